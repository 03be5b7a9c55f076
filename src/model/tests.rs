//! The promise, on whole Models: the same bits however a pass is arranged.

use super::testing::{HYBRIDS, TableCall, logits, tiny, tokens};
use super::*;
use crate::hub::DEFAULT_MODEL;
use crate::ops::Weights;
use crate::ops::testing::{assert_close, bits, fastest, reference, tuned};

#[test]
fn logits_are_the_same_bits_for_any_batch_chunking_threads_and_instruction_set() {
    ["plain", "llama", "llama_biases", "qwen3", "gemma3_text", "gpt_neox", "granite", "mistral"]
        .into_iter()
        .chain(HYBRIDS)
        .for_each(check_arrangements);
}

fn check_arrangements(variant: &str) {
    let tiny = |backend| testing::variant(variant, backend);
    let (ours, short, long) = (tokens(1, 70), tokens(2, 9), tokens(3, 100));
    let models: Vec<Model> = tuned().into_iter().map(tiny).collect();
    let expected = logits(&models[0], &[&ours], 70).remove(0);
    for chunk in [1, 2, 5, 16, 33, 100] {
        for model in &models {
            assert_eq!(bits(&logits(model, &[&ours], chunk)[0]), bits(&expected), "{model}");
            let batched = logits(model, &[&short, &ours, &long], chunk);
            assert_eq!(bits(&batched[1]), bits(&expected), "{model}");
        }
        let batched = logits(&tiny(reference()), &[&short, &ours, &long], chunk);
        assert_close(&batched[1], &expected, 1e-3);
    }
}

/// One constant for all machines: a CPU that rounds differently, or a change of summation order,
/// fails here.
#[test]
fn logits_are_the_same_bits_on_every_machine() {
    let hash = |variant| {
        let logits = logits(&testing::variant(variant, fastest()), &[&tokens(1, 70)], 70).remove(0);
        bits(&logits).iter().fold(0_u64, |hash, &x| hash.wrapping_mul(31).wrapping_add(x.into()))
    };
    assert_eq!(
        ["plain", "llama", "qwen3"].map(hash),
        [10_388_674_809_087_217_159, 12_245_952_567_310_470_183, 14_100_694_004_407_642_567]
    );
    assert_eq!(
        ["qwen3_5", "gemma4", "lfm3"].map(hash),
        [2_768_840_500_012_864_738, 1_262_589_097_876_101_546, 3_989_129_880_207_698_854]
    );
}

#[test]
fn each_configuration_gives_the_logits_of_transformers_and_peft() {
    #[derive(serde::Deserialize)]
    struct Expected {
        ids: Vec<u32>,
        last_logits: Vec<f32>,
    }
    let families = "llama llama_biases qwen2 qwen3 gemma3_text gpt_neox granite mistral smollm3";
    let adapters = "lora/llama lora/patterns lora/gpt2 lora/gpt_neox lora/gemma3_text";
    let hybrids = HYBRIDS.into_iter().flat_map(|name| [name.into(), format!("lora/{name}")]);
    let older = families.split(' ').chain(adapters.split(' ')).chain(["gemma3"]);
    for variant in &Vec::from_iter(older.map(String::from).chain(hybrids)) {
        let file = std::fs::read(format!("{}/{variant}_logits.json", testing::TINY)).unwrap();
        let Expected { ids, last_logits } = serde_json::from_slice(&file).unwrap();
        for backend in [fastest(), reference()] {
            let all = logits(&testing::variant(variant, backend), &[&ids], 50).remove(0);
            assert_close(&all[all.len() - last_logits.len()..], &last_logits, 2e-4);
        }
    }
}

#[test]
fn gpt2_logits_are_the_same_bits_for_any_chunking_threads_and_instruction_set() {
    let mut backends = tuned();
    let portable = testing::load(DEFAULT_MODEL, backends.remove(1));
    let fastest = testing::load(DEFAULT_MODEL, backends.pop().unwrap());
    let tokens = tokens(1, 120);
    let expected = bits(&logits(&fastest, &[&tokens], 120)[0]);
    for chunk in [1, 7, 50] {
        assert!(bits(&logits(&fastest, &[&tokens], chunk)[0]) == expected, "chunks of {chunk}");
    }
    assert!(expected.starts_with(&bits(&logits(&portable, &[&tokens[..4]], 4)[0])));
}

#[test]
fn the_head_gives_each_row_what_it_wants_and_computes_logits_for_no_others() {
    use OutputKind::{Argmax, Logits};
    const ARGMAX: OutputKind = Argmax { allowed: None };

    let (sender, calls) = std::sync::mpsc::channel();
    let model = testing::with_gate(tiny(fastest()), move |call| {
        sender.send(call).map_err(|_| unreachable!())
    });
    let tokens = tokens(1, 20);
    let all = logits(&model, &[&tokens], 20).remove(0);
    let rows: Vec<&[f32]> = all.chunks(model.limits().vocabulary).collect();

    let mut store = model.kv_store(&model.cache_layout(false), 2).unwrap();
    let mut run = |outputs: &[OutputKind]| {
        calls.try_iter().count();
        let (tokens, outputs) = (tokens.clone(), outputs.into());
        let input = SequenceInput {
            tokens,
            slots: ops::SlotMapping::new(0..20, vec![0, 1]),
            outputs,
            adapter: None,
        };
        let outputs = model.run(&mut *store, &[input], Weights::Exact).unwrap().remove(0);
        (outputs, calls.try_iter().skip(1).collect::<Vec<_>>())
    };
    let best = |row: usize| ops::argmax(rows[row]).unwrap();
    let mut odd_row = rows[19].to_vec();
    odd_row[best(19) as usize] = f32::MIN;
    let among = |allows: &dyn Fn(u32) -> bool| Argmax {
        allowed: Some(ops::TokenMask::of(odd_row.len(), allows).into()),
    };

    let kinds = [&[Logits][..], &[ARGMAX; 8], &[among(&|id| id != best(19))]];
    let (outputs, calls) = run(&kinds.concat());
    assert_eq!(calls, [TableCall::Argmax(9), TableCall::Logits(2)]);
    assert_eq!(outputs[0].logits(), Some(rows[10]));
    assert!((1..9).all(|at| outputs[at] == Output::Argmax(Some(best(10 + at)))));
    assert_eq!(outputs[9], Output::Argmax(ops::argmax(&odd_row)));

    let (outputs, calls) = run(&[ARGMAX, Logits]);
    assert_eq!(calls, [TableCall::Logits(2)], "so few rows are free");
    assert_eq!(
        (&outputs[0], outputs[1].logits()),
        (&Output::Argmax(Some(best(18))), Some(rows[19]))
    );
    assert_eq!(run(&[]), (vec![], vec![]));
    assert_eq!(run(&[among(&|id| id == 7)]), (vec![Output::Argmax(Some(7))], vec![]));
}

#[test]
fn what_a_host_program_holds_does_not_change_the_memory_plan() {
    let model = tiny(fastest());
    let before = model.spare_memory().unwrap();
    let _held = std::hint::black_box(vec![1_u8; 64 << 20]);
    assert_eq!(model.spare_memory(), Some(before));
}

#[test]
fn a_row_gets_its_own_adapter_and_the_same_bits_beside_any_others() {
    let (ours, others) = (tokens(1, 40), [tokens(2, 9), tokens(3, 50)]);
    let alone = ["llama", "lora/llama", "lora/patterns"]
        .map(|name| bits(&logits(&testing::variant(name, fastest()), &[&ours], 40)[0]));
    assert!(alone[0] != alone[1] && alone[1] != alone[2]);
    for backend in tuned() {
        let model = testing::adapted("llama", &["llama", "patterns"], backend);
        for (chunk, (expected, own)) in
            [1, 7, 50].into_iter().zip(alone.iter().zip([None, Some(0), Some(1)]))
        {
            for adapters in [[Some(1), own, None], [None, own, Some(0)]] {
                let mixed = testing::adapted_logits(
                    &model,
                    &[&others[0], &ours, &others[1]],
                    &adapters,
                    chunk,
                );
                assert_eq!(bits(&mixed[1]), *expected, "{model}, {adapters:?}");
            }
        }
    }
}

#[test]
fn models_that_share_resources_have_one_pool_and_split_the_memory() {
    let resources = Resources::default();
    let loader = |variant: &str, threads: usize| {
        let loader = ModelLoader::new(format!("{}/{variant}", testing::TINY)).device(Device::Cpu);
        loader.threads(threads.try_into().unwrap()).resources(&resources)
    };
    let first = loader("plain", 3).load().unwrap();
    let whole = first.spare_memory().unwrap();
    let encoder = loader("bert", 1).load_encoder().unwrap();
    assert!(encoder.to_string().contains("3 threads"), "{encoder}");
    assert!((whole - (1 << 20)..whole).contains(&first.spare_memory().unwrap()));
    let second = loader("llama", 1).load().unwrap();
    assert!((whole / 2 - (1 << 20)..whole / 2).contains(&first.spare_memory().unwrap()));
    drop((encoder, second));
    assert_eq!(first.spare_memory(), Some(whole));
}
