//! The exact kernels against the CPU's, by equality.

use std::collections::BTreeSet;
use std::sync::mpsc;

use futures::executor::block_on;

use super::product::tiling;
use super::weights::lay_out;
use crate::embed::testing::vectors;
use crate::model::testing::{adapted, adapted_logits, encoder, logits, tokens, variant};
use crate::ops::cuda::host::{GRAPHS, exact_on_host};
use crate::ops::cuda::launch::bucket;
use crate::ops::cuda::testing::Bench;
use crate::ops::testing::{Narrow, biased, bits, fastest, noise, uniform};
use crate::ops::{
    Attention, AttentionMask, BLOCK_SIZE, Backend, Epilogue, Format, HeadNorms, KvShape, LowRank,
    Matrix, Order, SlotMapping, Stored, Weights,
};
use crate::{Drafts, Engine, EngineOptions, Progress, Request, StructuredOutput};

const FORMATS: [Format; 3] = [Format::F32, Format::Bf16, Format::F16];

fn exact() -> Box<dyn Backend> {
    Box::new(exact_on_host(true))
}

#[track_caller]
fn assert_same(ours: &[f32], expected: &[f32], what: impl std::fmt::Debug) {
    assert!(
        ours.len() == expected.len() && expected.iter().all(|value| value.is_finite()),
        "{what:?}"
    );
    let differs =
        bits(ours).iter().zip(bits(expected)).position(|(ours, expected)| *ours != expected);
    assert_eq!(differs.map(|at| (at, ours[at], expected[at])), None, "{what:?}");
}

#[track_caller]
fn check(what: impl std::fmt::Debug, compute: impl Fn(&Bench) -> Vec<f32>) {
    assert_same(&compute(&Bench::cuda(true)), &compute(&Bench::Cpu(fastest())), what);
}

/// Weights of every magnitude, down to F16 subnormals, and with both signs of zero.
fn stored(count: usize, format: Format) -> Box<dyn Stored> {
    let scales = [1.0, 1e-6, 1.0, 3.0, 0.0, 0.1, 1.0].into_iter().cycle();
    let values: Vec<f32> =
        noise(1, count).iter().zip(scales).map(|(value, scale)| value * scale).collect();
    if format == Format::F32 {
        Box::new(values)
    } else {
        Box::new(Narrow::rounding(&values, format))
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn products_of_every_tiling_format_and_epilogue() {
    let sizes = [
        (1, 1, 1),
        (2, 36, 9),
        (7, 1029, 5),
        (1, 3072, 3),
        (19, 130, 20),
        (40, 197, 1541),
        (130, 68, 3077),
    ];
    let kernels: BTreeSet<_> =
        sizes.iter().map(|&(rows, _, outputs)| tiling(bucket(rows), outputs).0).collect();
    assert_eq!(kernels.len(), 3);
    for (at, (rows, inputs, outputs)) in sizes.into_iter().enumerate() {
        for case in 0..if outputs < 100 { 6 } else { 3 } {
            let (values, epilogue) = (stored(inputs * outputs, FORMATS[case % 3]), (case + at) % 6);
            check((rows, inputs, outputs, case), |bench| {
                let order = [Order::InputsByOutputs, Order::OutputsByInputs][case % 2];
                let (matrix, bias) = (
                    Matrix { values: &*values, inputs, outputs, order },
                    (case != 1).then(|| noise(2, outputs)),
                );
                let linear = bench.backend().linear(matrix, bias).unwrap();
                let (x, second) = (
                    bench.put(&noise(3, rows * inputs), inputs),
                    bench.put(&noise(4, rows * outputs), outputs),
                );
                bench.get(linear.forward(&x, epilogues(&second)[epilogue], Weights::Exact))
            });
        }
    }
}

fn epilogues(second: &candle_core::Tensor) -> [Epilogue<'_>; 7] {
    use Epilogue::*;
    [Keep, Gelu, ErfGelu, Gate(second), GeluGate(second), ErfGeluGate(second), Add(second)]
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn activations_from_denormals_to_beyond_where_exp_saturates() {
    let scales = [1e-42, 1e-20, 1e-3, 1.0, 4.0, 12.0, 130.0, 1e15].into_iter().cycle();
    let values: Vec<f32> =
        noise(1, 2000).iter().zip(scales).map(|(value, scale)| value * scale).collect();
    for epilogue in 0..6 {
        check(epilogue, |bench| {
            let matrix = Matrix {
                values: &values,
                inputs: 1,
                outputs: values.len(),
                order: Order::OutputsByInputs,
            };
            let (linear, second) =
                (bench.backend().linear(matrix, None).unwrap(), bench.put(&values, values.len()));
            bench.get(linear.forward(
                &bench.put(&[1.0], 1),
                epilogues(&second)[epilogue],
                Weights::Exact,
            ))
        });
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn adapters_of_any_rank_in_one_product() {
    let (inputs, outputs, adapters) = (53, 270, [Some(1), None, Some(0), Some(2), Some(1)]);
    check("adapters", |bench| {
        let matrix = Matrix {
            values: &noise(1, inputs * outputs),
            inputs,
            outputs,
            order: Order::OutputsByInputs,
        };
        let mut linear = bench.backend().linear(matrix, Some(noise(2, outputs))).unwrap();
        for rank in [Some(1), Some(35), None] {
            let update = |rank| LowRank {
                rank,
                down: noise(3, rank * inputs),
                up: noise(4, rank * outputs),
            };
            linear.add_adapter(rank.map(update)).unwrap();
        }
        let x = bench.put(&noise(5, adapters.len() * inputs), inputs);
        bench.get(linear.forward_adapted(&x, Epilogue::Gelu, Weights::Exact, &adapters))
    });
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn tables_norms_and_rotations() {
    for format in FORMATS {
        let values = stored(301 * 11, format);
        check(format, |bench| {
            let matrix = Matrix {
                values: &*values,
                inputs: 301,
                outputs: 11,
                order: Order::OutputsByInputs,
            };
            let table = bench.backend().table(matrix).unwrap();
            let alone = bench.get(table.embed(&[10, 0, 9], None));
            [alone, bench.get(table.embed(&[4], Some(&bench.put(&noise(2, 301), 301))))].concat()
        });
    }
    for (rows, width) in [(1, 1), (3, 37), (2, 256), (1, 777), (2, 1300)] {
        let x: Vec<f32> = noise(1, rows * width).iter().map(|x| x * 3.0 + 40.0).collect();
        check(width, |bench| {
            let layer = bench.backend().layer_norm(noise(2, width), noise(3, width), 1e-5).unwrap();
            let rms = bench.backend().rms_norm(noise(2, width), 0.3).unwrap();
            [&layer, &rms].map(|norm| bench.get(norm.forward(&bench.put(&x, width)))).concat()
        });
    }
    for (heads, head_size, normed) in
        [(6, 2, false), (1, 10, true), (19, 130, false), (19, 130, true)]
    {
        let shape = KvShape { layers: 1, heads, kv_heads: 1, head_size };
        check(shape, |bench| {
            let norms = HeadNorms {
                queries: noise(3, head_size),
                keys: noise(4, head_size),
                values: None,
                epsilon: 0.1,
            };
            let rotary = bench.backend().rotary(shape, normed.then_some(norms)).unwrap();
            let qkv = bench.put(&noise(1, 3 * shape.qkv_width()), shape.qkv_width());
            bench.get(rotary.forward(&qkv, &noise(2, 3 * head_size)))
        });
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn attention_under_every_mask_reads_block_tables_and_nothing_uncommitted() {
    use AttentionMask::*;
    // The long cases wrap the ring of stages, span several blocks of scores, and take several launches.
    for (heads, kv_heads, head_size, known, mask) in [
        (3, 3, 5, 15, Causal),
        (6, 2, 70, 31, Causal),
        (20, 1, 256, 3, Causal),
        (2, 1, 512, 18, Causal),
        (2, 1, 8, 530, Causal),
        (2, 2, 18, 600, SlidingWindow(150)),
        (4, 2, 6, 40, SlidingWindow(1)),
        (2, 2, 20, 100, Bidirectional),
        (2, 2, 5, 200, Bidirectional),
        (4, 2, 5, 300, Bidirectional),
        (2, 1, 6, 400, TwoSidedWindow(70)),
    ] {
        let shape = KvShape { layers: 2, heads, kv_heads, head_size };
        let (width, blocks) = (shape.qkv_width(), (known + 3_usize).div_ceil(BLOCK_SIZE) as u32);
        let long = |positions| SlotMapping::new(positions, (1..=blocks).rev().collect());
        let short = |positions| SlotMapping::new(positions, vec![0]);
        check((shape, mask), |bench| {
            let layout = if known == 300 { biased(shape) } else { uniform(shape) };
            let mut pool = bench.backend().kv_store(&layout, blocks as usize + 1).unwrap();
            let mut pass = |sequences, qkv: Vec<f32>| {
                let mut pass = pool.begin(sequences).unwrap();
                bench.get(pass.attend(1, &bench.put(&qkv, width), Attention { scale: 1.7, mask }))
            };
            pass(vec![short(0..4), long(known..known + 3)], vec![f32::NAN; 7 * width]);
            let mut all = pass(vec![long(0..known), short(0..1)], noise(1, (known + 1) * width));
            all.extend(pass(vec![short(1..2), long(known..known + 2)], noise(2, 3 * width)));
            all
        });
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn every_family_has_the_cpus_logits_in_any_batch_and_chunks_and_from_graphs() {
    let sequences = [&tokens(1, 26)[..], &tokens(2, 3), &tokens(3, 9)];
    let rotary = "llama llama_biases qwen2 qwen3 gemma3_text gpt_neox granite mistral smollm3 qwen3_5 gemma4 lfm2 lfm3 granite4";
    for name in ["plain", "options", "f16"].into_iter().chain(rotary.split(' ')) {
        let (expected, model) =
            (logits(&variant(name, fastest()), &sequences, 26), variant(name, exact()));
        GRAPHS.take();
        for chunk in [26, 7, 1] {
            assert_same(
                &logits(&model, &sequences, chunk).concat(),
                &expected.concat(),
                (name, chunk),
            );
        }
        assert!(GRAPHS.get().1 > 15);
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn adapters_and_encoders_have_the_cpus_bits() {
    let sequences = [&tokens(1, 9)[..], &tokens(2, 3), &tokens(3, 6)];
    let mixed = |backend| {
        let model = adapted("llama", &["llama", "patterns"], backend);
        adapted_logits(&model, &sequences, &[None, Some(0), Some(1)], 1).concat()
    };
    assert_same(&mixed(exact()), &mixed(fastest()), "adapters");
    let others =
        "mpnet modernbert_classifier nomic_bert embedding_gemma qwen3_reranker qwen3_5_classifier";
    let short = ["bert", "roberta", "xlm_reranker"].map(|name| (name, 40));
    for (name, longest) in short.into_iter().chain(others.split(' ').map(|name| (name, 90))) {
        let run = |backend| vectors(&encoder(name, backend), &[23, 1, longest]).concat();
        assert_same(&run(exact()), &run(fastest()), name);
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn an_engine_has_the_cpus_answers_with_cache_hits_and_drafts_from_n_grams_and_grammars() {
    let prompt = "the cat and the dog and the cat and the dog and the cat and the dog and the";
    let requests = [
        Request::new("the").max_tokens(12),
        Request::new(prompt).max_tokens(5).logprobs(true),
        Request::new(prompt).max_tokens(5).logprobs(true).temperature(0.8).seed(1),
        Request::new("a").structured(StructuredOutput::Regex("zq[0-9]xwvjk[0-9]".into())),
    ];
    let run = |name, backend, drafts| {
        let options = EngineOptions { drafts, kv_cache_mb: Some(1), ..Default::default() };
        let engine = Engine::start(variant(name, backend), options).unwrap();
        requests.clone().map(|request| {
            let (report, accepted) = mpsc::channel();
            let observer = move |progress| {
                if let Progress::Drafts { accepted, .. } = progress {
                    report.send(accepted).unwrap();
                }
            };
            let mut batch =
                engine.prepare(request, 1).unwrap().on_progress(observer).start().unwrap();
            loop {
                if let (_, crate::Event::Done(answer)) =
                    block_on(batch.next_event()).unwrap().unwrap()
                {
                    let logprobs = answer.logprobs.as_deref().map(bits);
                    break (
                        (answer.token_ids, logprobs, answer.cached_tokens),
                        accepted.try_iter().sum::<usize>(),
                    );
                }
            }
        })
    };
    for name in ["qwen3_5", "lfm3"] {
        let answers = |backend, drafts| run(name, backend, drafts).map(|(answer, _)| answer);
        let ours = answers(exact(), Drafts::All);
        assert_eq!(ours, answers(fastest(), Drafts::None), "{name}");
        assert!(ours[2].2 > BLOCK_SIZE, "{name}: {ours:?}");
    }
    let (ours, expected) =
        (run("plain", exact(), Drafts::All), run("plain", fastest(), Drafts::None));
    assert_eq!(
        ours.each_ref().map(|(answer, _)| answer),
        expected.each_ref().map(|(answer, _)| answer)
    );
    assert!(ours[0].1 > 0 && ours[2].0.2 >= BLOCK_SIZE && ours[3].1 > 2, "{ours:?}");
}

#[test]
fn weights_of_16_bits_take_half_the_memory() {
    let words = FORMATS.map(|format| {
        let values = stored(64 * 128, format);
        lay_out(Matrix {
            values: &*values,
            inputs: 64,
            outputs: 128,
            order: Order::OutputsByInputs,
        })
        .unwrap()
        .len()
    });
    assert_eq!(words, [8192, 4096, 4096]);
    assert_eq!(FORMATS.map(|format| exact_on_host(false).weight_bytes(format)), [4, 2, 2]);
}
