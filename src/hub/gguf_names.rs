//! What the names of GGUF files say: which are parts of one Model, and how that Model is quantised.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::{InferenceError, Result};
use crate::hub::files::{is_gguf, stays_inside};

/// The ending that llama.cpp's splitter gives each part. A file may have up to 999 parts.
static PART: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"-\d{5}-of-(00\d{3})(\.(?i:gguf))$").expect("the regex is valid"));

/// All the parts of the file of which `name` is one.
pub(super) fn parts(name: &str) -> Vec<String> {
    let count = PART.captures(name).and_then(|found| found[1].parse().ok());
    match count {
        Some(count @ 1_u32..) => (1..=count)
            .map(|part| PART.replace(name, format!("-{part:05}-of-$1$2")).into())
            .collect(),
        _ => vec![name.into()],
    }
}

/// Each language Model among the `names`: its name without the part's number and the extension, and one
/// of its files.
fn models(names: &[String]) -> BTreeMap<String, &String> {
    let is_model = |name: &&String| {
        // Vision towers and importance matrices are published beside the Models.
        let own = name.rsplit('/').next().unwrap_or_default().to_lowercase();
        is_gguf(name)
            && stays_inside(name)
            && !own.contains("mmproj")
            && !own.starts_with(['.'])
            && !own.starts_with("imatrix")
            && !own.ends_with("imatrix.gguf")
    };
    let stem = |name: &str| {
        let whole = PART.replace(name, "$2");
        whole[..whole.len() - ".gguf".len()].to_owned()
    };
    names.iter().filter(is_model).map(|name| (stem(name), name)).collect()
}

/// The stems that `tag` fits best: as the whole name, or else as its last words, or else as any of its words.
fn matching<'a>(stems: &[&'a String], tag: &str) -> Vec<&'a String> {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    let tag = words(tag.strip_suffix(".gguf").unwrap_or(tag));
    // `Model_Q4_0` has the tag `Q4_0` too.
    let after_underscore = format!("_{}", &tag[1..]);
    let fits: [&dyn Fn(&str) -> bool; 3] = [
        &|stem| stem == tag,
        &|stem| stem.ends_with(&tag) || stem.ends_with(&after_underscore),
        &|stem| stem.contains(&tag),
    ];
    let each =
        fits.map(|fits| Vec::from_iter(stems.iter().copied().filter(|stem| fits(&words(stem)))));
    each.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
}

/// A short tag for each Model among the `names`, which [`choose`] takes.
pub(super) fn tags(names: &[String]) -> Vec<String> {
    let models = models(names);
    let stems = Vec::from_iter(models.keys());
    let tag = |&stem: &&String| {
        let last = stem.rsplit(['-', '.', '/']).next().unwrap_or_default();
        if matching(&stems, last) == [stem] { last.to_owned() } else { stem.clone() }
    };
    stems.iter().map(tag).collect()
}

/// The parts of the one Model among the `names` of `place` that has the `tag`.
pub(super) fn choose(place: &str, names: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let models = models(names);
    let stems = Vec::from_iter(models.keys());
    let found = tag.map_or_else(|| stems.clone(), |tag| matching(&stems, tag));
    let problem = match (&found[..], tag) {
        ([stem], _) => return Ok(parts(models[*stem])),
        _ if stems.is_empty() => "no GGUF file of a language Model".into(),
        ([], Some(tag)) => format!("no GGUF file with the tag \"{tag:.80}\""),
        (_, Some(tag)) => format!("several GGUF files with the tag \"{tag:.80}\""),
        (_, None) => "several GGUF files".into(),
    };
    let fitting = Vec::from_iter(found.iter().map(|&stem| stem.clone()));
    let tags = if tag.is_some() && !found.is_empty() { fitting } else { tags(names) };
    let remedy = match tags.iter().find(|tag| tag.eq_ignore_ascii_case("Q4_K_M")).or(tags.first()) {
        Some(example) => format!("choose one as in {place}:{example}. It has {}", tags.join(", ")),
        None => "check the name".into(),
    };
    Err(InferenceError::invalid("model", format!("{place} has {problem}: {remedy}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_finds_one_model_whatever_its_case_and_place() {
        let names = [
            "README.md",
            "mmproj-m-F16.gguf",
            "m-1.7B-BF16.gguf",
            "m-1.7B-f16.gguf",
            "m-1.7B.Q4_K_M.gguf",
            "m-1.7B-Q4_K.gguf",
            "m-1.7B-UD-Q4_K.gguf",
            "m_q5_0.GGUF",
            "m-Q6_K-imat.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ]
        .map(String::from);
        let choose = |tag| choose("o/m", &names, tag).map_err(|error| error.to_string());
        for (tag, at) in [
            ("F16", 3),
            ("bf16", 2),
            ("q4_k_m", 4),
            ("UD-Q4_K", 6),
            ("m-1.7B-Q4_K.gguf", 5),
            ("Q5_0", 7),
            ("Q6_K", 8),
        ] {
            assert_eq!(choose(Some(tag)).unwrap(), [&*names[at]], "{tag}");
        }
        assert_eq!(choose(Some("Q8_0")).unwrap(), [&*names[10], &names[9]]);
        assert!(choose(Some("Q4_K")).unwrap_err().ends_with("It has m-1.7B-Q4_K, m-1.7B-UD-Q4_K"));
        for tag in [None, Some("Q4"), Some("")] {
            assert!(choose(tag).unwrap_err().contains("as in o/m:Q4_K_M"), "{tag:?}");
        }
        assert_eq!(tags(&names).iter().filter(|tag| choose(Some(tag)).is_ok()).count(), 8);
    }
}
