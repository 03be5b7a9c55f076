//! The JSON files that describe a Model.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::files::{file_error, read_text};
use crate::error::{InferenceError, Result};

/// No size in a real configuration comes near this, and below it products cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

const MOST_LAYERS: usize = 4096;

/// A JSON object from a file. Null counts as absent, and errors name the file and the key.
#[derive(Default)]
pub(crate) struct Config {
    pub path: PathBuf,
    values: Map<String, Value>,
}

impl Config {
    pub fn new(path: &Path, values: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), values }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let values = serde_json::from_str(&text)
            .or_else(|_| serde_json::from_str(&without_non_finite(&text)));
        let values = values.map_err(|error| {
            file_error(path, format!("not a JSON object ({error}): correct it or copy it again"))
        })?;
        Ok(Self::new(path, values))
    }

    pub fn error(&self, problem: impl Display) -> InferenceError {
        file_error(&self.path, problem)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|error| self.error(format!("{key}: {error}")))
    }

    /// The number under `key`, which must be in the `range`.
    pub fn within<T>(&self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + Display + PartialOrd,
    {
        match self.get::<T>(key)? {
            Some(number) if !range.contains(&number) => {
                let (least, most) = range.into_inner();
                Err(self.error(format!("{key} is {number}, outside {least} to {most}")))
            }
            number => Ok(number),
        }
    }

    /// The dimension under the first of `keys` that is present.
    pub fn size(&self, keys: &[&str], default: usize) -> Result<usize> {
        let first = keys.iter().find_map(|key| self.within(key, 1..=LARGEST_SIZE).transpose());
        first.unwrap_or(Ok(default))
    }

    /// The number of layers, as [`size`](Self::size) finds it.
    pub fn layers(&self, keys: &[&str], default: usize) -> Result<usize> {
        match self.size(keys, default)? {
            count @ ..=MOST_LAYERS => Ok(count),
            count => Err(self.error(format!("{count} layers are over the limit of {MOST_LAYERS}"))),
        }
    }

    /// `width / heads`, which must be whole.
    pub fn head_size(&self, width: usize, heads: usize) -> Result<usize> {
        match width.is_multiple_of(heads) {
            true => Ok(width / heads),
            false => {
                Err(self.error(format!("the width {width} is not a multiple of the {heads} heads")))
            }
        }
    }

    /// The list under `key`, which must have at least `layers` entries.
    pub fn for_each_layer<T: DeserializeOwned>(
        &self,
        key: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>> {
        match self.get::<Vec<T>>(key)? {
            Some(list) if list.len() < layers => {
                Err(self.error(format!("{key} has {} entries for {layers} layers", list.len())))
            }
            list => Ok(list),
        }
    }

    /// The text under `key`, which must be one of the `known` values. By default the first.
    pub fn choice(&self, key: &str, known: &[&str]) -> Result<String> {
        let value: String = self.get(key)?.unwrap_or_else(|| known[0].into());
        self.require_one_of(key, Some(value.clone()), known).map(|_| value)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter()
    }

    /// Whether the key is there, even as null.
    pub fn mentions(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// The first object under `keys` that is not empty, or an empty one.
    pub fn part(&self, keys: &[&str]) -> Result<Self> {
        let mut values = Map::new();
        for key in keys {
            if values.is_empty() {
                values = self.get(key)?.unwrap_or_default();
            }
        }
        Ok(Self { path: self.path.clone(), values })
    }

    pub fn overridden(mut self, by: Self) -> Self {
        self.values.extend(by.values);
        self
    }

    /// A number above 0, which must be there unless it has a `default`.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 && number.is_finite() => Ok(number),
            Some(number) => Err(self.error(format!("{key} is {number}, not a positive number"))),
            None => Err(self.error(format!("{key} is missing"))),
        }
    }

    /// What a norm adds to its variance.
    pub fn epsilon(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.within(key, 0.0..=1.0)?.unwrap_or(default))
    }

    /// Refuses a list under `key` that holds any but the `known` values.
    pub fn require_each_of(&self, key: &str, known: &[&str]) -> Result<()> {
        let values: Vec<String> = self.get(key)?.unwrap_or_default();
        values
            .into_iter()
            .try_for_each(|value| self.require_one_of(key, Some(value), known).map(drop))
    }

    /// The index of `value` among the `known` values of `key`.
    pub fn require_one_of(
        &self,
        key: &str,
        value: Option<String>,
        known: &[&str],
    ) -> Result<usize> {
        if let Some(index) = known.iter().position(|&name| Some(name) == value.as_deref()) {
            return Ok(index);
        }
        let problem = match value {
            Some(value) => format!("{key} {:?} is not supported", format!("{value:.100}")),
            None => format!("{key} is missing"),
        };
        Err(self.error(format!("{problem}: use a Model with {}", known.join(" or "))))
    }

    /// Refuses an option that would change the maths, unless it is off or empty.
    pub fn require_unset(&self, key: &str) -> Result<()> {
        match self.values.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => Ok(()),
            Some(Value::Object(members)) if members.is_empty() => Ok(()),
            Some(Value::Array(items)) if items.is_empty() => Ok(()),
            Some(_) => Err(self.unsupported(key)),
        }
    }

    pub fn unsupported(&self, key: &str) -> InferenceError {
        self.error(format!("{key} is not supported: use a Model without it"))
    }
}

/// Python's `json` writes `Infinity` and `NaN`, which JSON lacks. They become null.
fn without_non_finite(text: &str) -> Cow<'_, str> {
    static STRING_OR_WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"("(?:[^"\\]|\\.)*")|-?Infinity|NaN"#).expect("the regex is valid")
    });
    STRING_OR_WORD.replace_all(text, |found: &Captures| {
        found.get(1).map_or("null", |string| string.as_str()).to_owned()
    })
}
