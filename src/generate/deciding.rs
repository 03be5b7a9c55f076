//! Decisions as requests: a sequence for each question, which ends with its labels' logits.

use std::sync::{Arc, OnceLock};

use super::request::{Prompt, Request};
use super::validate::Validator;
use crate::decision::{Asked, DecisionReader, DecisionRequest, Prompter};
use crate::error::Result;
use crate::model::{DecisionConfig, Model};

/// The settings for decisions of a Model, and then of each of its adapters. A fault in them fails only decisions.
pub(super) struct Deciders(Vec<(Result<DecisionConfig>, OnceLock<Result<Prompter>>)>);

impl Deciders {
    pub fn of(model: &Model) -> Self {
        Self(
            model.decision_configs.iter().map(|config| (config.clone(), OnceLock::new())).collect(),
        )
    }

    pub fn prompter(&self, adapter: Option<usize>, validator: &Validator) -> Result<&Prompter> {
        let (config, prompter) = &self.0[adapter.map_or(0, |number| number + 1)];
        let make = || Prompter::new(Arc::clone(&validator.tokenizer), config.clone()?);
        prompter.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    pub fn request(
        &self,
        asked: DecisionRequest,
        adapter: Option<usize>,
        validator: &Validator,
    ) -> Result<(Request, DecisionReader)> {
        let mut request = Request::new("").up_to(0);
        request.params.cache_salt = asked.cache_salt.as_deref().map(Arc::from);
        let (prompts, reader) =
            self.prompter(adapter, validator)?
                .prompts(asked, adapter.is_some(), |text| validator.require_fitting(text))?;
        let prompt = |(asked, labels)| match asked {
            Asked::Chat(chat) => (Prompt::Chat(*chat), labels),
            Asked::Tokens(ids) => (Prompt::Tokens(ids), labels),
        };
        (request.prompts, request.params.labels) = prompts.into_iter().map(prompt).unzip();
        Ok((request, reader))
    }
}
