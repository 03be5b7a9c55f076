//! Checking the classes under `architectures`.

use crate::error::Result;
use crate::hub::config::Config;
use crate::model::head::CLASSIFIER_CLASS;

/// Refuses any class but the family's `own`, its bare backbone and its classifier. All start with the `stem`.
pub(super) fn require_class(config: &Config, stem: &str, own: &[&str]) -> Result<()> {
    let heads = own.iter().copied().chain(["Model", CLASSIFIER_CLASS]);
    let known = Vec::from_iter(heads.map(|head| format!("{stem}{head}")));
    // LFM2 was first published in capitals, and the text part of a multimodal family has `Text` in its name.
    let is_known = |class: &String| {
        known.iter().any(|name| name.eq_ignore_ascii_case(&class.replacen("Text", "", 1)))
    };
    match config.get::<Vec<String>>("architectures")?.unwrap_or_default().iter().all(is_known) {
        true => Ok(()),
        false => config
            .require_each_of("architectures", &Vec::from_iter(known.iter().map(String::as_str))),
    }
}
