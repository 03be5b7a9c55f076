//! Recurrent states and sliding windows in the KV pool and the prefix cache.

use super::*;
use crate::model::testing::variant;

const STATEFUL: [&str; 3] = ["qwen3_5", "lfm2", "lfm3"];

fn rig(name: &str) -> Rig {
    Rig::of(variant(name, fastest()), 400, |options| options.drafts = Drafts::Ngram)
}

/// The answer's `cached_tokens`, after checking that its bits are those of a run without any cache hit.
fn cached(shared: &mut Rig, name: &str, prompt: &[u32]) -> usize {
    let [hit, fresh] = [shared, &mut rig(name)].map(|rig| rig.answer(prompt.into(), 6, true));
    assert_eq!((hit.token_ids, hit.logprobs), (fresh.token_ids, fresh.logprobs), "{name}");
    hit.cached_tokens
}

#[test]
fn a_second_turn_goes_on_from_the_answer_or_from_near_the_end_of_the_prompt() {
    for name in STATEFUL {
        let (mut rig, prompt) = (rig(name), tokens(1, 75));
        let answer = rig.answer(prompt.clone(), 20, false).token_ids;
        assert_eq!(cached(&mut rig, name, &[&prompt[..], &answer, &tokens(2, 9)].concat()), 94);
        // A template has written the end of the first Prompt differently.
        assert_eq!(cached(&mut rig, name, &[&prompt[..70], &tokens(3, 9)].concat()), 70);
        assert_eq!(cached(&mut rig, name, &prompt), 74);
    }
}

#[test]
fn a_shared_start_gets_a_snapshot_where_the_prompts_part() {
    let row = |seed| [tokens(1, 101), tokens(seed, 40)].concat();
    for name in STATEFUL {
        let mut one_by_one = rig(name);
        assert_eq!([2, 3, 4].map(|seed| cached(&mut one_by_one, name, &row(seed))), [0, 0, 101]);

        let mut together = rig(name);
        let all = [2, 3, 4].map(|seed| together.submit(row(seed), 4, false));
        together.run();
        assert_eq!(all.map(|one| outcome(one).unwrap().cached_tokens), [0, 101, 101], "{name}");
    }
}

#[test]
fn states_count_against_the_pool() {
    let mut rig = Rig::of(variant("qwen3_5", fastest()), 8, |_| {});
    let all = [1, 2, 3].map(|seed| rig.submit(tokens(seed, 5), 9, false));
    rig.core.step();
    let occupancy = rig.load.occupancy();
    assert_eq!((occupancy.running, occupancy.blocks_used), (1, rig.pool.demand().state_blocks + 1));
    rig.run();
    assert!(all.into_iter().all(|one| outcome(one).unwrap().tokens_generated == 9));
}

#[test]
fn positions_that_have_left_every_window_give_their_blocks_back() {
    for name in ["gemma3_text", "gemma4", "mistral"] {
        let mut rig = Rig::of(variant(name, fastest()), 16, |options| options.prefix_cache = false);
        let _generation = rig.submit(tokens(1, 200), 50, false);
        (0..30).for_each(|_| rig.core.step());
        // The 15 blocks of table 0, and at most 3 for a window of about 20 positions.
        let (used, tables) = (rig.load.blocks - rig.pool.free(), rig.pool.demand().windowed_tables);
        assert!(tables > 0 && used <= 15 + 3 * tables, "{name}: {used}");
    }
}

#[test]
fn a_windowed_prefix_is_resumed_at_any_block_whose_window_is_still_cached() {
    let (mut rig, prompt) = (rig("gemma4"), tokens(1, 200));
    rig.answer(prompt.clone(), 2, false);
    assert_eq!(cached(&mut rig, "gemma4", &[&prompt[..70], &tokens(2, 9)].concat()), 64);
}

#[test]
fn a_request_that_waits_for_room_keeps_the_snapshot_that_it_will_resume() {
    let model = variant("qwen3_5", fastest());
    let state_blocks = model.cache_layout(false).demand.state_blocks;
    // Room for a running sequence and a snapshot, but not for a third state.
    let (mut rig, prompt) = (Rig::of(model, state_blocks + 12, |_| {}), tokens(1, 22));
    let answer = rig.answer(prompt.clone(), 20, false).token_ids;
    let _other = rig.submit(tokens(2, 5), 20, false);
    rig.core.step();
    assert_eq!(rig.answer([prompt, answer, tokens(3, 4)].concat(), 2, false).cached_tokens, 41);
}

#[test]
fn a_long_prompt_waits_until_its_windows_fit() {
    let model = variant("gemma4", fastest());
    let mut rig = Rig::of(model, 24, |options| options.prefix_cache = false);
    let short = rig.submit(tokens(1, 5), 10, false);
    rig.core.step();
    // Enough for the Prompt's table 0 and one pass, but not for the window behind the next pass.
    let tables = rig.pool.demand().windowed_tables;
    let held = rig.pool.take(rig.pool.free() - (16 + 9 * tables + 1 + tables)).unwrap();
    let long = rig.submit(tokens(2, 250), 2, false);
    rig.core.step();
    assert_eq!(rig.core.scheduler.running.len(), 1);
    drop(held);
    rig.run();
    assert!(outcome(short).is_ok() && outcome(long).is_ok() && rig.count(is_preemption) == 0);
}

#[test]
fn a_system_message_is_computed_once() {
    const END: u32 = 299;
    let mut rig = rig("qwen3_5");
    rig.validator.end_tokens = [END].into();
    let chat = |seed| [vec![7; 50], vec![END, 8, 9], tokens(seed, 60)].concat();
    assert_eq!([2, 3].map(|seed| rig.answer(chat(seed), 1, false).cached_tokens), [0, 53]);
}
