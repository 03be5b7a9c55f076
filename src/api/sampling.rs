//! The sampling settings that are both flags and fields of a body.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Number;
use utoipa::ToSchema;
use vllm_inferencer::{InferenceError, Request, Result};

#[derive(Clone, Default, clap::Args, Deserialize, Serialize, ToSchema)]
#[group(requires = "generating")]
pub struct Sampling {
    /// How freely Tokens are drawn. 0 is Greedy Sampling and the default; on the OpenAI routes the default is the checkpoint's or else 1, and the most is 2
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    #[schema(minimum = 0)]
    pub temperature: Option<f64>,

    /// Draw from only this many of the likeliest Tokens; 0 and -1 mean all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[schema(minimum = -1)]
    top_k: Option<i64>,

    /// Draw from only the likeliest Tokens that hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,

    /// Draw from only the Tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f64>,

    /// Above 1, makes Tokens that are already in the text less likely
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    #[schema(minimum = 0.01, maximum = 100)]
    repetition_penalty: Option<f64>,

    /// The same seed gives the same text, under any load
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[schema(value_type = Option<i64>)]
    seed: Option<Number>,

    /// End just before this text; there may be several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(default, deserialize_with = "one_or_many")]
    #[schema(value_type = Option<Stop>)]
    pub stop: Option<Vec<String>>,

    /// End at any of these Tokens, as at an end-of-text Token
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    stop_token_ids: Option<Vec<u32>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Stop {
    One(String),
    Many(Vec<String>),
}

fn one_or_many<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Option::deserialize(source)?.map(|stop| match stop {
        Stop::One(string) => vec![string],
        Stop::Many(strings) => strings,
    }))
}

impl Sampling {
    /// `request` with the settings that are given here.
    pub fn apply(&self, request: Request) -> Result<Request> {
        let top_k = |count: i64| match count {
            -1.. => Ok(usize::try_from(count).unwrap_or(0)),
            _ => Err(InferenceError::invalid(
                "top_k",
                format!("top_k must be at least -1, not {count}"),
            )),
        };
        let seed = |seed: &Number| {
            seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)).ok_or_else(|| {
                let message = format!("seed must be a whole number of 64 bits, not {seed}");
                InferenceError::invalid("seed", message)
            })
        };
        Ok(request
            .given(self.temperature, Request::temperature)
            .given(self.top_k.map(top_k).transpose()?, Request::top_k)
            .given(self.top_p, Request::top_p)
            .given(self.min_p, Request::min_p)
            .given(self.stop_token_ids.clone(), Request::stop_token_ids)
            .given(self.repetition_penalty, Request::repetition_penalty)
            .given(self.seed.as_ref().map(seed).transpose()?, Request::seed)
            .given(self.stop.as_ref(), Request::stop))
    }
}

/// Calls a builder's method only if there is a value for it.
pub trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> Given for Builder {}
