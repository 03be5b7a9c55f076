//! The tenants file: each tenant's keys, priority and limits.

use std::collections::{BTreeMap, HashMap};
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use vllm_inferencer::Tenant;

/// The one tenant of a server without a tenants file.
pub const DEFAULT: &str = "default";

const LONGEST_NAME: usize = 64;

type KeyHash = [u8; 32];

/// The tenant and the limits that an API key maps to.
pub struct Account {
    pub tenant: Tenant,
    pub limits: Limits,
    pub user_requests_per_minute: Option<NonZeroU64>,
    /// The limits on all tenants together.
    pub global: Limits,
}

/// An absent limit is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub requests_per_minute: Option<NonZeroU64>,
    pub concurrent_requests: Option<NonZeroU64>,
    /// The Token budget, and its period in seconds.
    pub budget: Option<(NonZeroU64, NonZeroU32)>,
}

impl Account {
    pub fn unlimited() -> Arc<Self> {
        let (tenant, none) = (Tenant::new(DEFAULT, Priority::Normal as u16), Limits::default());
        Arc::new(Self { tenant, limits: none, user_requests_per_minute: None, global: none })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tenants: BTreeMap<String, Entry>,
    #[serde(default)]
    global: LimitFields,
}

/// The discriminant is the tenant's fair-share weight.
#[derive(Clone, Copy)]
enum Priority {
    Low = 1,
    Normal = 2,
    High = 4,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LimitFields {
    requests_per_minute: Option<NonZeroU64>,
    concurrent_requests: Option<NonZeroU64>,
    token_budget: Option<NonZeroU64>,
    budget_seconds: Option<NonZeroU32>,
}

impl LimitFields {
    fn read(self) -> Result<Limits, &'static str> {
        const DAY: NonZeroU32 = NonZeroU32::new(86_400).unwrap();
        let Self { requests_per_minute, concurrent_requests, token_budget, budget_seconds } = self;
        if budget_seconds.is_some() && token_budget.is_none() {
            return Err("has budget_seconds but no token_budget");
        }
        let budget = token_budget.map(|tokens| (tokens, budget_seconds.unwrap_or(DAY)));
        Ok(Limits { requests_per_minute, concurrent_requests, budget })
    }
}

/// One tenant's table. It repeats [`LimitFields`], since serde cannot both flatten and refuse unknown fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    key_sha256: Hashes,
    priority: Option<String>,
    user_requests_per_minute: Option<NonZeroU64>,
    requests_per_minute: Option<NonZeroU64>,
    concurrent_requests: Option<NonZeroU64>,
    token_budget: Option<NonZeroU64>,
    budget_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "key_sha256 must be a string or a list of them")]
enum Hashes {
    One(String),
    Many(Vec<String>),
}

/// Accounts by the hashes of their keys. Only hashes are compared, so timing reveals nothing about a key.
pub struct Tenants(HashMap<KeyHash, Arc<Account>>);

impl Tenants {
    pub fn single(key: &str) -> Self {
        Self([(hash(key.as_bytes()), Account::unlimited())].into())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(|account| account.tenant.name())
    }

    pub fn find(&self, key: &[u8]) -> Option<Arc<Account>> {
        self.0.get(&hash(key)).cloned()
    }

    /// The error never quotes a value, which may be a key put there by mistake.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed {
            return Err("it is not text: save it as UTF-8".into());
        }
        let file: File = toml::from_str(&text).map_err(|error| {
            let before =
                &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            format!(
                "it is not valid TOML for tenants at line {line}: {}",
                without_value(error.message())
            )
        })?;
        if file.tenants.is_empty() {
            return Err("it has no tenants: add [tenants.NAME] with a key_sha256, which may be [] to admit nobody".into());
        }
        let global = file.global.read().map_err(|problem| format!("[global] {problem}"))?;
        let mut all = Self(HashMap::new());
        for (name, entry) in file.tenants {
            all.add(&name, entry, global)
                .map_err(|problem| format!("tenant {:?} {problem}", format!("{name:.64}")))?;
        }
        Ok(all)
    }

    fn add(&mut self, name: &str, entry: Entry, global: Limits) -> Result<(), String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=LONGEST_NAME).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err(format!("needs a name of 1 to {LONGEST_NAME} letters, digits, -, _ or ."));
        }
        let priority = match entry.priority.map(|name| name.trim().to_ascii_lowercase()).as_deref()
        {
            Some("low") => Priority::Low,
            Some("normal") | None => Priority::Normal,
            Some("high") => Priority::High,
            Some(_) => return Err("has a priority that is not high, normal or low".into()),
        };
        let limits = LimitFields {
            requests_per_minute: entry.requests_per_minute,
            concurrent_requests: entry.concurrent_requests,
            token_budget: entry.token_budget,
            budget_seconds: entry.budget_seconds,
        };
        let account = Arc::new(Account {
            tenant: Tenant::new(name, priority as u16),
            limits: limits.read()?,
            user_requests_per_minute: entry.user_requests_per_minute,
            global,
        });
        let hashes = match entry.key_sha256 {
            Hashes::One(one) => vec![one],
            Hashes::Many(many) => many,
        };
        for digits in hashes {
            let mut key = KeyHash::default();
            if hex::decode_to_slice(digits, &mut key).is_err() {
                return Err(r#"has a key_sha256 that is not the 64 digits from printf %s "$KEY" | sha256sum"#.into());
            }
            if key == hash(b"") || key == hash(b"\n") {
                return Err("has the hash of an empty key".into());
            }
            if let Some(other) = self.0.insert(key, Arc::clone(&account)) {
                return Err(format!("has a key that {:?} has already", other.tenant.name()));
            }
        }
        Ok(())
    }
}

fn hash(key: &[u8]) -> KeyHash {
    Sha256::digest(key).into()
}

/// Rewords serde's `message` in the file's terms, and without the offending value, which may be a key.
fn without_value(message: &str) -> String {
    match message.rsplit_once("expected ") {
        Some((_, kind)) if kind.starts_with("a nonzero") => {
            "expected a whole number of at least 1".into()
        }
        Some((_, "a map" | "struct Entry" | "struct LimitFields")) => {
            "expected a table such as [tenants.NAME] or [global]".into()
        }
        Some((_, fields)) if message.starts_with("unknown field") => {
            format!("unknown field, expected {fields}")
        }
        Some((_, "a string")) => "expected a text in quotes".into(),
        _ => message.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(rest: &str) -> String {
        format!("[tenants.a]\nkey_sha256 = \"{}\"\n{rest}\n", hex::encode(hash(b"key")))
    }

    #[test]
    fn limits_are_read_from_a_file_as_any_editor_saves_it() {
        let text = file("token_budget = 1_000\nconcurrent_requests = 2").replace('\n', "\r\n");
        let text = format!("\u{feff}{text}");
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let tenants = Tenants::parse(bytes).unwrap();
            let expected = Limits {
                requests_per_minute: None,
                concurrent_requests: NonZeroU64::new(2),
                budget: NonZeroU64::new(1000).zip(NonZeroU32::new(86_400)),
            };
            assert_eq!(tenants.find(b"key").unwrap().limits, expected);
            assert!(tenants.find(b"other").is_none());
        }
    }

    #[test]
    fn every_field_of_a_released_file_keeps_its_meaning() {
        let file = include_bytes!("../../../tests/fixtures/release/tenants.toml");
        let tenants = Tenants::parse(file).unwrap();
        let limits = |requests, concurrent, tokens, seconds| Limits {
            requests_per_minute: NonZeroU64::new(requests),
            concurrent_requests: NonZeroU64::new(concurrent),
            budget: NonZeroU64::new(tokens).zip(NonZeroU32::new(seconds)),
        };
        for (key, name, weight, user_requests, own) in [
            ("acme-key", "acme", 4, 1, limits(600, 8, 5_000_000, 3600)),
            ("rotated-key", "acme", 4, 1, limits(600, 8, 5_000_000, 3600)),
            ("small-key", "small", 1, 0, limits(1, 0, 10, 86_400)),
        ] {
            let account = tenants.find(key.as_bytes()).unwrap();
            // `==` compares only the names.
            assert_eq!(format!("{:?}", account.tenant), format!("{:?}", Tenant::new(name, weight)));
            assert_eq!(account.user_requests_per_minute, NonZeroU64::new(user_requests));
            assert_eq!((account.limits, account.global), (own, limits(2000, 64, 9_000_000, 7200)));
        }
    }

    #[test]
    fn a_bad_file_says_why_and_quotes_no_value() {
        let empty = hex::encode(hash(b""));
        for (text, reason) in [
            (String::new(), "no tenants"),
            (file("key = \"hunter2\""), "line 3: unknown field"),
            (file("hunter2 = 1"), "line 3: unknown field"),
            (file("hunter2"), "line 3"),
            (file("token_budget = \"hunter2\""), "at least 1"),
            (file("requests_per_minute = 0"), "at least 1"),
            (file("requests_per_minute = -1"), "at least 1"),
            (file("budget_seconds = 5"), "no token_budget"),
            (file("priority = \"hunter2\""), "high, normal or low"),
            (file("priority = 1"), "in quotes"),
            (file("[global]\nbudget_seconds = 5"), "[global] has budget_seconds"),
            (file("[global]\nhunter2 = 5"), "line 4: unknown field"),
            (format!("global = \"hunter2\"\n{}", file("")), "a table"),
            (file(&file("")), "duplicate"),
            (file(&file("").replace(".a]", ".b]")), "that \"a\" has already"),
            (file("").replace(".a]", ".\"a b\"]"), "needs a name"),
            ("tenants.a = \"hunter2\"".into(), "a table"),
            ("tenants = \"hunter2\"".into(), "a table"),
            ("tenants.a.key_sha256 = \"hunter2\"".into(), "sha256sum"),
            (format!("tenants.a.key_sha256 = [\"{empty}\"]"), "empty key"),
        ] {
            let error = Tenants::parse(text.as_bytes()).err().unwrap();
            assert!(error.contains(reason) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
