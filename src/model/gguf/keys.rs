//! Reading the metadata of one architecture.

use serde_json::Value;

use crate::error::Result;
use crate::hub::config::Config;

/// The metadata under the architecture's name.
pub(super) struct Keys<'a> {
    pub metadata: &'a Config,
    pub prefix: &'a str,
}

impl Keys<'_> {
    pub fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub fn get<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.metadata.size(&[&self.full(key)], default.unwrap_or(0))? {
            0 => Err(self.metadata.error(format!("{} is missing", self.full(key)))),
            size => Ok(size),
        }
    }

    /// A size that may be listed for each layer, where the first that is not 0 counts.
    pub fn first_size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.list(key)? {
            Some(sizes) => Ok(sizes.into_iter().find(|&size| size > 0).or(default).unwrap_or(0)),
            None => self.size(key, default),
        }
    }

    /// The numbers under `key`, with 1 for true, if the value is a list.
    pub fn list(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let number = |value: &Value| value.as_u64().unwrap_or((value == true).into()) as usize;
        Ok(self
            .get::<Value>(key)?
            .and_then(|value| Some(value.as_array()?.iter().map(number).collect())))
    }

    /// Refuses any value under `key` but the `neutral` one.
    pub fn require(&self, key: &str, neutral: impl Into<Value>) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if value != neutral.into() => {
                Err(self.metadata.unsupported(&self.full(key)))
            }
            _ => Ok(()),
        }
    }
}
