//! The probability of each of `--choice`'s labels.

use serde_json::Value;
use vllm_inferencer::{Engine, Event, Prompt, Request, Response, Result};

use crate::api::json::Rest;

/// How likely the Model is to begin its answer with each label, as a share of all the labels. The labels
/// are scored after the Prompt's Tokens in `context` and the `response`'s reasoning: all before its `answer`.
pub async fn probabilities(
    engine: &Engine,
    mut context: Vec<u32>,
    response: &Response,
    answer: &str,
    labels: &[String],
) -> Result<Rest> {
    let (tokenizer, mut reasoning, mut unspelled) =
        (engine.tokenizer(), &response.token_ids[..], answer.len());
    while let [before @ .., last] = reasoning
        && unspelled > 0
    {
        (reasoning, unspelled) =
            (before, unspelled.saturating_sub(tokenizer.bytes_of(*last)?.len()));
    }
    context.extend(reasoning);

    let mut distinct: Vec<(&String, Vec<u32>)> = Vec::new();
    for label in labels {
        if distinct.iter().all(|(known, _)| *known != label) {
            distinct.push((label, engine.label_tokens(label)?));
        }
    }
    let prompts =
        distinct.iter().map(|(_, ids)| Prompt::Tokens([&context[..], ids].concat())).collect();
    let request =
        Request::new("").prompts(prompts).up_to(0).echo(true).scores(0).unscored(context.len());
    let (mut generation, mut sums) =
        (engine.prepare(request, 1)?.start()?, vec![0.0_f64; distinct.len()]);
    while let Some((index, event)) = generation.next_event().await.transpose()? {
        if let Event::Logprob(score) = event {
            sums[index] += f64::from(score.logprob.unwrap_or(0.0));
        }
    }
    let spellings: Vec<_> = distinct.iter().map(|(_, ids)| &ids[..]).collect();
    // Six digits are more than the logprobs have.
    let short = |share: f64| Value::from(format!("{share:.5e}").parse().unwrap_or(share));
    let names = distinct.iter().map(|(label, _)| label.to_string());
    Ok(names.zip(shares(&spellings, &sums).map(short)).collect())
}

/// A label that begins a longer label does not get the longer label's probability.
fn shares(spellings: &[&[u32]], logprobs: &[f64]) -> impl Iterator<Item = f64> {
    let highest = logprobs.iter().copied().fold(f64::MIN, f64::max);
    let mut shares: Vec<f64> =
        logprobs.iter().map(|logprob| libm::exp(logprob - highest)).collect();
    let mut order = Vec::from_iter(0..spellings.len());
    order.sort_by_key(|&at| std::cmp::Reverse(spellings[at].len()));
    for (place, &at) in order.iter().enumerate() {
        let longer =
            order[..place].iter().filter(|&&other| spellings[other].starts_with(spellings[at]));
        shares[at] = (shares[at] - longer.map(|&other| shares[other]).sum::<f64>()).max(0.0);
    }
    let total: f64 = shares.iter().sum();
    shares.into_iter().map(move |share| share / total)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_that_begins_others_keeps_only_what_they_leave() {
        let spellings: [&[u32]; 4] = [&[1], &[1, 2, 3], &[4], &[1, 2]];
        let logprobs = [0.4, 0.05, 0.1, 0.3].map(f64::ln);
        let shares = super::shares(&spellings, &logprobs);
        assert_eq!(
            Vec::from_iter(shares.map(|share| (share * 1e6).round() / 1e6)),
            [0.2, 0.1, 0.2, 0.5]
        );
    }
}
