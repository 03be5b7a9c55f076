//! Each kernel against the reference, and whole Models through the launches that a GPU would get.

use candle_core::Device;

use super::host::{FREE_MEMORY, GRAPHS, NOTED, exact_on_host, on_host};
use super::testing::Bench;
use super::*;
use crate::model::testing::{TINY, TableCall, load, logits, tokens, try_load, variant, with_gate};
use crate::ops::testing::{assert_close, noise, reference, uniform};
use crate::ops::{BLOCK_SIZE, Epilogue, Order, SlotMapping, Weights, argmax};
use crate::{Drafts, Engine, EngineOptions, Request};

#[track_caller]
fn check(compute: impl Fn(&Bench) -> Vec<f32>) {
    assert_close(&compute(&Bench::cuda(false)), &compute(&Bench::Cpu(reference())), 1e-4);
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn linear_with_each_epilogue_for_few_and_many_rows() {
    for (rows, inputs, outputs) in [
        (1, 1, 1),
        (2, 36, 9),
        (7, 1028, 5),
        (1, 3072, 3),
        (8, 8192, 2),
        (5, 37, 50),
        (8, 4, 3),
        (9, 4, 3),
    ] {
        let weight = noise(1, inputs * outputs);
        for epilogue in 0..4 {
            check(|bench| {
                let order = [Order::InputsByOutputs, Order::OutputsByInputs][epilogue % 2];
                let bias = (epilogue != rows % 4).then(|| noise(2, outputs));
                let linear = bench
                    .backend()
                    .linear(Matrix { values: &weight, inputs, outputs, order }, bias)
                    .unwrap();
                let x = bench.put(&noise(3, rows * inputs), inputs);
                let second = bench.put(&noise(4, rows * outputs), outputs);
                let then = [
                    Epilogue::Keep,
                    Epilogue::Gelu,
                    Epilogue::Gate(&second),
                    Epilogue::Add(&second),
                ][epilogue];
                bench.get(linear.forward(&x, then, Weights::Exact))
            });
        }
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn norms_with_an_offset_mean() {
    for (rows, width) in [(1, 1), (3, 37), (2, 256), (1, 777), (2, 1300)] {
        let x: Vec<f32> = noise(1, rows * width).iter().map(|x| x * 3.0 + 40.0).collect();
        check(|bench| {
            let norm = bench.backend().layer_norm(noise(2, width), noise(3, width), 1e-5).unwrap();
            bench.get(norm.forward(&bench.put(&x, width)))
        });
        check(|bench| {
            bench.get(
                bench
                    .backend()
                    .rms_norm(noise(2, width), 0.5)
                    .unwrap()
                    .forward(&bench.put(&x, width)),
            )
        });
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn rotary_positions_with_and_without_head_norms() {
    for (head_size, normed) in [(2, false), (10, true), (130, false), (130, true)] {
        let shape = KvShape { layers: 1, heads: 6, kv_heads: 2, head_size };
        check(|bench| {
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
fn a_table_embeds_and_refuses_an_id_that_it_lacks() {
    let values = noise(1, 300 * 5);
    let matrix = Matrix { values: &values, inputs: 300, outputs: 5, order: Order::OutputsByInputs };
    check(|bench| {
        let table = bench.backend().table(matrix).unwrap();
        assert!(table.embed(&[5], None).is_err());
        bench.get(table.embed(&[4, 0, 4], Some(&bench.put(&noise(2, 900), 300))))
    });
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn argmax_takes_the_lowest_index_of_a_tie_and_refuses_what_is_not_finite() {
    // With one input of 1, the logits are the weights.
    let changes: [&[(usize, f32)]; 6] = [
        &[],
        &[(999, 2.0)],
        &[(700, 2.0), (444, 2.0), (513, 2.0)],
        &[(300, f32::NAN)],
        &[(0, f32::INFINITY)],
        &[(999, f32::NEG_INFINITY)],
    ];
    let rows = changes.map(|changes| {
        let mut row = noise(1, 1000);
        changes.iter().for_each(|&(at, value)| row[at] = value);
        row
    });
    for row in rows.into_iter().chain([vec![-3.0], vec![-1.0; 300]]) {
        let bench = Bench::cuda(false);
        let matrix =
            Matrix { values: &row, inputs: 1, outputs: row.len(), order: Order::OutputsByInputs };
        let winners =
            bench.backend().table(matrix).unwrap().argmax(&bench.put(&[1.0; 9], 1), Weights::Exact);
        assert_eq!(winners.unwrap(), [argmax(&row); 9]);
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn attention_reads_block_tables_and_nothing_uncommitted() {
    // (heads, key heads, head size, cached positions). In all but the first, the warps loop more than once.
    for (heads, kv_heads, head_size, known) in
        [(3, 3, 5, 15), (4, 2, 70, 31), (1, 1, 256, 18), (1, 1, 8, 70)]
    {
        let shape = KvShape { layers: 2, heads, kv_heads, head_size };
        let (width, blocks) = (shape.qkv_width(), (known + 3_usize).div_ceil(BLOCK_SIZE) as u32);
        let long = |positions| SlotMapping::new(positions, (1..=blocks).rev().collect());
        let short = |positions| SlotMapping::new(positions, vec![0]);
        check(|bench| {
            let mut pool = bench.backend().kv_store(&uniform(shape), blocks as usize + 1).unwrap();
            let mut pass = |sequences, qkv: Vec<f32>| {
                let mut pass = pool.begin(sequences).unwrap();
                bench.get(pass.attend(
                    1,
                    &bench.put(&qkv, width),
                    crate::ops::Attention::causal(2.0),
                ))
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
fn whole_models_match_the_reference_and_a_replayed_graph_changes_nothing() {
    // Three sequences, then two: the same bucket has different Tokens, positions and rows.
    let sequences = [&tokens(1, 5)[..], &tokens(2, 3), &tokens(3, 5), &tokens(4, 5)];
    for name in ["plain", "qwen3", "smollm3"] {
        let expected = logits(&variant(name, reference()), &sequences, 5).concat();
        let on_graphs = |graphs, chunk| {
            logits(&variant(name, on_host(true, graphs)), &sequences, chunk).concat()
        };
        assert_close(&on_graphs(false, 5), &expected, 1e-3);
        GRAPHS.take();
        assert_close(&on_graphs(true, 1), &expected, 1e-3);
        assert!(matches!(GRAPHS.get(), (1, 3..)), "{:?}", GRAPHS.get());
    }
}

#[test]
#[ignore = "SKIPPED: needs `make kernel-test`"]
fn n_gram_drafts_run_when_asked_for_and_change_no_token() {
    let answer = |drafts| {
        let (passes, seen) = std::sync::mpsc::channel();
        let model = with_gate(variant("plain", on_host(true, true)), move |call| {
            passes.send(call == TableCall::Argmax(1)).map_err(|_| unreachable!())
        });
        let options = EngineOptions { drafts, kv_cache_mb: Some(1), ..Default::default() };
        let engine = Engine::start(model, options).unwrap();
        let ids = engine.generate(Request::new("the").max_tokens(6)).unwrap().token_ids;
        (ids, seen.try_iter().filter(|&one_row| one_row).count())
    };
    let [(expected, plain), (ids, with_drafts)] = [Drafts::All, Drafts::Ngram].map(answer);
    assert!(ids == expected && plain == 6 && with_drafts < 6, "{with_drafts} of {ids:?}");
}

#[test]
fn decoding_captures_one_graph_for_each_bucket_and_then_notes_only_the_head() {
    let backends: [fn() -> Box<dyn Backend>; 2] =
        [|| on_host(false, true), || Box::new(exact_on_host(false))];
    for (name, backend) in
        ["plain", "llama", "qwen3"].into_iter().flat_map(|name| backends.map(|one| (name, one)))
    {
        // 5 sequences, then 4, 3, 2 and 1: the buckets are 8, 4, 4, 2 and 1.
        let all = tokens(1, 100);
        let sequences = [20, 40, 60, 80, 100].map(|length| &all[..length]);
        GRAPHS.take();
        NOTED.take();
        logits(&variant(name, backend()), &sequences, 1);
        let (graphs, noted) = (GRAPHS.take(), NOTED.take());
        assert!(matches!((graphs, noted), ((4, 92..), 100..300)), "{name}: {graphs:?}, {noted}");
        logits(&variant(name, backend()), &sequences, 20);
        logits(&variant(name, on_host(false, false)), &sequences, 1);
        assert!(GRAPHS.take() == (0, 0) && NOTED.take() > 1500);
    }
}

#[test]
fn the_kv_pool_and_the_weights_are_held_to_the_gpus_free_memory() {
    const MIB: u64 = 1 << 20;
    let folder = crate::model::testing::copy_with("qwen3", "max_position_embeddings", 1 << 22);
    let load = |free_mib: u64| {
        FREE_MEMORY.set(Some(free_mib * MIB));
        try_load(folder.path().to_str().unwrap(), on_host(false, true))
    };
    let pool_mib = |model| {
        let crate::Occupancy { blocks, .. } =
            Engine::start(model, EngineOptions::default()).unwrap().occupancy();
        blocks as u64
            * KvShape { layers: 2, heads: 4, kv_heads: 2, head_size: 20 }
                .layer_bytes(crate::ops::Format::F32) as u64
            * 2
            / MIB
    };
    assert_eq!([553, 2513].map(|free| pool_mib(load(free).unwrap())), [20, 1000]);
    let refusal = load(500).unwrap_err().to_string();
    assert!(
        ["500 MiB free", "Kernels::Exact", "Device::Cpu"]
            .iter()
            .all(|words| refusal.contains(words)),
        "{refusal}"
    );
    let options = EngineOptions { kv_cache_mb: Some(41), ..Default::default() };
    assert!(
        Engine::start(load(553).unwrap(), options)
            .is_err_and(|error| error.to_string().contains("40 MiB"))
    );
}

#[test]
fn only_the_exact_kernels_share_the_cpus_fingerprints() {
    let both = |backend| {
        let model = variant("plain", backend);
        (model.system_fingerprint().unwrap(), model.fingerprint().unwrap())
    };
    let (cpu, tuned) = (both(crate::ops::testing::fastest()), both(on_host(false, true)));
    assert!(both(Box::new(exact_on_host(false))) == cpu && tuned.0 != cpu.0 && tuned.1 != cpu.1);
}

#[test]
fn an_overwritten_activation_or_a_block_beyond_the_pool_is_an_error() {
    let bench = Bench::cuda(false);
    let (old, norm) = (bench.put(&[1.0], 1), bench.backend().rms_norm(vec![1.0], 0.0).unwrap());
    (0..9).for_each(|_| _ = bench.put(&[1.0], 1));
    assert!(norm.forward(&old).is_err());
    let mut pool = bench
        .backend()
        .kv_store(&uniform(KvShape { layers: 1, heads: 1, kv_heads: 1, head_size: 2 }), 2)
        .unwrap();
    assert!(pool.begin(vec![SlotMapping::new(0..1, vec![2])]).is_err());
}

#[test]
fn models_that_the_kernels_cannot_run_get_the_reference_ones_by_default() {
    // The tiny checkpoint, 11 times as wide and with one head.
    let (plain, wide) = (std::path::Path::new(TINY).join("plain"), tempfile::tempdir().unwrap());
    let mut tensors =
        candle_core::safetensors::load(plain.join("model.safetensors"), &Device::Cpu).unwrap();
    for tensor in tensors.values_mut() {
        let times = tensor.dims().iter().map(|size| if size % 24 == 0 { 11 } else { 1 });
        *tensor = tensor.repeat(times.collect::<Vec<usize>>()).unwrap();
    }
    candle_core::safetensors::save(&tensors, wide.path().join("model.safetensors")).unwrap();
    let config = serde_json::json!({
        "model_type": "gpt2", "n_embd": 264, "n_head": 1, "n_layer": 2, "n_positions": 128,
        "vocab_size": 320, "eos_token_id": 0,
    });
    std::fs::write(wide.path().join("config.json"), config.to_string()).unwrap();
    std::fs::copy(plain.join("tokenizer.json"), wide.path().join("tokenizer.json")).unwrap();

    let model = load(wide.path().to_str().unwrap(), on_host(false, true));
    assert_eq!(model.kernels(), Kernels::Reference);
    assert_eq!(logits(&model, &[&tokens(1, 3)], 3)[0].len(), 3 * 320);
    for (names, kernels) in [
        (&["plain", "smollm3"][..], Kernels::Tuned),
        (&["gpt_neox", "gemma3_text", "granite", "mistral", "lora/llama"], Kernels::Reference),
    ] {
        names
            .iter()
            .for_each(|name| assert_eq!(variant(name, on_host(false, true)).kernels(), kernels));
    }
}
