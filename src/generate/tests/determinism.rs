//! Any load gives each request the bits that it gets alone.

use proptest::prelude::*;

use super::*;
use crate::model::testing::Spy;

#[derive(Clone, Debug)]
struct Arrival {
    /// Steps since the previous arrival.
    delay: usize,
    request: Request,
    /// The step, counted from its arrival, at which its caller leaves.
    cancel: Option<usize>,
}

fn form() -> StructuredOutput {
    let fields = serde_json::json!({"is it": {"type": "boolean"}, "the": {"type": "string", "maxLength": 4}});
    StructuredOutput::JsonSchema(
        serde_json::json!({"properties": fields, "required": ["is it", "the"], "additionalProperties": false, "type": "object"}),
    )
}

fn arrival() -> impl Strategy<Value = Arrival> {
    // A stem that others share, then a tail that few do.
    let prompt = (0..3_u64, 0..70_usize, 10..14_u64, 1..20_usize).prop_map(
        |(stem, stem_length, tail, tail_length)| {
            [tokens(stem, stem_length), tokens(tail, tail_length)].concat()
        },
    );
    let cancel = proptest::option::weighted(0.25, 0..12_usize);
    let scores = proptest::option::weighted(0.3, 0..4_usize);
    let params = (1..39_usize, 0..10, any::<u64>(), any::<[bool; 2]>(), scores);
    (0..6_usize, prompt, params, cancel).prop_map(
        |(delay, prompt, (max_tokens, sampling, seed, [logprobs, echo], scores), cancel)| {
            // A form cannot follow part of a character.
            let prompt = [prompt, vec![70; usize::from((3..7).contains(&sampling))]].concat();
            let request = Request::new(prompt)
                .max_tokens(max_tokens)
                .logprobs(logprobs)
                .seed(seed)
                .echo(echo);
            let mut request = match sampling {
                0 => request.temperature(1.0).stop(["e ", "th"]),
                1 => request.temperature(0.7).top_k(40).top_p(0.9).presence_penalty(0.5),
                2 => request.repetition_penalty(1.3),
                3 => request.structured(form()),
                4 => request.structured(form()).temperature(1.5).min_p(0.01),
                5 => {
                    request.structured(StructuredOutput::Regex("(the cat, ){2}[a-z ]{3,9}".into()))
                }
                6 => request.structured(StructuredOutput::Choice(
                    ["the cat", "the cat sat on it", "the hat", "is not", "is"]
                        .map(String::from)
                        .into(),
                )),
                _ => request,
            };
            request.params.scores = scores;
            Arrival { delay, request, cancel }
        },
    )
}

#[test]
fn under_any_load_each_request_gets_its_solo_bits_and_every_block_comes_back() {
    let arrivals = proptest::collection::vec(arrival(), 1..14);
    let setups =
        (8..16_usize, 1..8_usize, proptest::bool::weighted(0.8), proptest::bool::weighted(0.9));
    let sources = proptest::sample::select(
        &[Drafts::All, Drafts::All, Drafts::Model, Drafts::Ngram, Drafts::None][..],
    );
    let preemptions = std::cell::Cell::new(0);
    proptest!(crate::ops::testing::seeded(180), |(arrivals in arrivals, (blocks, max_batch, prefix_cache, kv_cache) in setups, drafts in sources, tenants in 1..4_usize, early in 0..14, variant in proptest::sample::select(&["plain", "qwen3", "qwen3_5", "qwen3_5", "gemma4", "lfm3"][..]))| {
        let (model, spy) = Spy::on(testing::variant(variant, fastest()));
        // Room for a few states.
        let blocks = blocks + model.cache_layout(false).demand.state_blocks * (blocks % 4);
        let mut rig = Rig::of(model, blocks, |options| {
            (options.max_batch, options.prefix_cache, options.kv_cache) = (max_batch, prefix_cache, kv_cache);
            options.drafts = drafts;
        });
        (0..early).for_each(|_| rig.core.work());
        let (mut step, mut live) = (0, Vec::<(&Arrival, usize, Generation)>::new());
        let mut coming = arrivals.iter().peekable();
        let mut last = 0;
        while coming.peek().is_some() || !rig.core.scheduler.is_idle() {
            while let Some(arrival) = coming.next_if(|next| step >= last + next.delay) {
                rig.tenant = [("a", 1), ("b", 1), ("c", 4)].map(|(name, weight)| Tenant::new(name, weight))[arrival.delay % tenants].clone();
                let generation = rig.send(arrival.request.clone());
                live.push((arrival, step, generation));
                last = step;
            }
            rig.core.work();
            step += 1;
            live.retain(|(arrival, since, _)| arrival.cancel.is_none_or(|after| step < since + after));
            prop_assert!(step < 10_000 && rig.core.scheduler.running.len() <= max_batch);
        }

        let seen = spy.hidden_states();
        for (arrival, _, generation) in live {
            let (model, solo_spy) = Spy::on(testing::variant(variant, fastest()));
            let mut alone = Rig::of(model, 8, |_| {});
            let solo = alone.send(arrival.request.clone());
            alone.run();
            prop_assert_eq!(transcript(generation), transcript(solo));
            prop_assert!(solo_spy.hidden_states().is_subset(&seen), "some hidden states differ from the solo run's");
        }

        rig.core.scheduler.evict_all();
        prop_assert_eq!(rig.pool.free(), rig.load.blocks);
        preemptions.set(preemptions.get() + rig.count(is_preemption));
    });
    assert!(preemptions.get() > 20, "{preemptions:?}");
}
