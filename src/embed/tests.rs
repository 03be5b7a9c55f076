use super::testing::{pool_and_store, text, vectors};
use crate::model::testing::encoder;
use crate::ops::testing::{assert_close, bits, fastest, reference, tuned};

const LONG: [&str; 9] = [
    "mpnet",
    "nomic_bert",
    "modernbert_reranker",
    "modernbert_classifier",
    "qwen3_embedding",
    "embedding_gemma",
    "gemma4_embedding",
    "qwen3_reranker",
    "qwen3_5_classifier",
];

fn hash(variant: &str) -> u64 {
    let load = |backend| encoder(variant, backend);
    let expected = vectors(&load(fastest()), &[23]).remove(0);
    for encoder in tuned().into_iter().map(load) {
        assert_eq!(bits(&vectors(&encoder, &[40, 1, 23, 40])[2]), bits(&expected), "{encoder}");
    }
    assert_close(&vectors(&load(reference()), &[1, 23, 40])[1], &expected, 1e-4);
    bits(&expected).iter().fold(0_u64, |hash, &x| hash.wrapping_mul(31).wrapping_add(x.into()))
}

#[test]
fn a_vector_is_the_same_bits_in_any_batch_and_on_every_machine() {
    let hashes = ["bert", "roberta", "xlm_reranker"].map(hash);
    assert_eq!(hashes, [5_730_907_739_906_861_594, 15_237_734_973_632_221_664, 3_224_777_534]);
    assert_eq!(LONG.map(hash).into_iter().fold(0, u64::wrapping_add), 14_204_126_366_888_625_707);
}

#[test]
fn a_text_in_steps_has_the_bits_of_one_pass_whatever_runs_between_the_steps() {
    for variant in LONG {
        let encoder = encoder(variant, fastest());
        let ((pool, mut store), long, short) = (pool_and_store(&encoder), text(445), text(9));
        let [(slots, _long_blocks), (other, _short_blocks)] =
            [445, 9].map(|length| pool.place(length, None));
        let (mut steps, mut count) = (encoder.long_text((&long, &slots)).unwrap(), 0);
        let output = loop {
            count += 1;
            match encoder.step(&mut *store, &long, &mut steps).unwrap() {
                Some(output) => break output,
                None => encoder.run(&mut *store, &[(&short, &other)], &mut encoder.seat()).unwrap(),
            };
        };
        assert!(count >= 4);
        assert_eq!(bits(&output), bits(&vectors(&encoder, &[445])[0]), "{variant}");
    }
}

#[test]
fn a_text_after_a_shared_prefix_has_the_bits_of_the_whole_text() {
    for variant in ["qwen3_embedding", "gemma4_embedding", "qwen3_reranker"] {
        let encoder = encoder(variant, fastest());
        let (pool, mut store) = pool_and_store(&encoder);
        let (mut prefix, expected) = (pool.prefix(48), vectors(&encoder, &[50, 70]));
        for (length, rows, expected) in [(50, 50, &expected[0]), (70, 22, &expected[1])] {
            let (slots, _blocks) = pool.place(length, Some(&prefix));
            let output =
                encoder.run(&mut *store, &[(&text(length), &slots)], &mut encoder.seat()).unwrap();
            assert_eq!(
                (slots.positions.len(), bits(&output[0])),
                (rows, bits(expected)),
                "{variant}"
            );
            prefix.is_computed = true;
        }
    }
}
