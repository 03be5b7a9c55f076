use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};

use crate::hub::gguf::Header;
use crate::model::testing::{self, TINY, logits, tokens};
use crate::ops::testing::{bits, fastest, tuned};
use crate::ops::{BLOCK_SIZE, Precision};
use crate::text::Tokenizer;

const QUANTIZED: &str = "gguf/quantized.gguf";

#[test]
fn a_quantized_file_has_the_same_bits_in_any_batch_chunking_and_on_any_cpu() {
    let (long, short) = (tokens(1, 70), tokens(2, 23));
    let expected = bits(&logits(&testing::variant(QUANTIZED, fastest()), &[&long], 70)[0]);
    for (backend, chunk) in tuned().into_iter().zip([1, 7, 16, 33].into_iter().cycle()) {
        let model = testing::variant(QUANTIZED, backend);
        assert!(bits(&logits(&model, &[&short, &long], chunk)[1]) == expected, "{model}, {chunk}");
    }
}

#[test]
fn only_a_quantized_file_keeps_16_bit_keys_and_values() {
    for (name, precision, bytes) in
        [(QUANTIZED, Precision::Quantized, 2), ("gguf/llama.gguf", Precision::F32, 4)]
    {
        let model = testing::variant(name, fastest());
        let shape = model.backbone.architecture.shape;
        assert_eq!(model.precision(), precision);
        assert_eq!(
            model.cache_layout(false).block_bytes(),
            2 * shape.layers * shape.kv_width() * BLOCK_SIZE * bytes
        );
    }
}

/// Nearly all of a header is its vocabulary, so most changes go to what lies before and after that.
#[test]
fn a_mutated_header_is_refused_or_runs_and_never_panics() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let copy = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    let (mut refused, mut ran) = (0, 0);
    for name in ["quantized", "gpt_neox", "gemma3_text", "gpt2", "qwen3_5", "gemma4", "lfm3"] {
        let path = format!("{TINY}/gguf/{name}.gguf");
        let whole = fs::read(&path).unwrap();
        let end = Header::read(path.as_ref())
            .unwrap()
            .tensors()
            .unwrap()
            .iter()
            .map(|tensor| tensor.start)
            .min()
            .unwrap() as usize;
        for _ in 0..400 {
            let mut bytes = whole.clone();
            let region = [0..1200, end - 1200..end, 0..end][random.random_range(0..3)].clone();
            let at = random.random_range(region);
            match random.random_range(0..4) {
                0 => bytes[at] ^= 1 << random.random_range(0..8),
                1 => bytes[at..at + 4].fill(0),
                2 => bytes[at..at + 3].fill(255),
                _ => bytes[at] = random.random(),
            }
            fs::write(&copy, bytes).unwrap();
            match testing::try_load(copy.path().to_str().unwrap(), fastest()) {
                Err(_) => refused += 1,
                Ok(model) if model.limits().context >= 3 => {
                    let _ = model.tokenizer().encode("A text, in 東京", true);
                    ran += logits(&model, &[&[1, 2, 3]], 3).len();
                }
                Ok(_) => {}
            }
        }
    }
    assert!(refused > 400 && ran > 100, "{refused} refused, {ran} ran");
}

#[test]
#[ignore = "needs llama.cpp's vocabularies: run `make gguf-check`"]
fn token_ids_are_those_of_llama_cpp_on_its_vocabulary_files() {
    let folder = std::env::var("LLAMA_CPP_MODELS").unwrap();
    for name in [
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "qwen2",
        "mpt",
        "refact",
        "starcoder",
        "qwen35",
        "gemma-4",
    ] {
        let path = |ending| Path::new(&folder).join(format!("ggml-vocab-{name}.gguf{ending}"));
        let tokenizer = Tokenizer::from_gguf(&Header::read(&path("")).unwrap()).unwrap();
        let [texts, ids] = [".inp", ".out"].map(|ending| fs::read_to_string(path(ending)).unwrap());
        let cases = Vec::from_iter(texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()));
        assert!(cases.len() > 40);
        for (text, ids) in cases {
            let ids = Vec::from_iter(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(tokenizer.encode(text, false).unwrap(), ids, "{name}: {text:?}");
            assert_eq!(tokenizer.decode(&ids).unwrap(), text, "{name}");
        }
    }
}
