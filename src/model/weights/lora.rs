//! LoRA adapters, as PEFT saves them.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::path::PathBuf;

use regex::Regex;
use serde_json::Value;

use super::checkpoint::Checkpoint;
use super::reader::Projection;
use super::safetensors;
use crate::error::{InferenceError, Result};
use crate::hub;
use crate::hub::config::Config;
use crate::hub::files::file_error;
use crate::hub::source::{ModelSource, is_hub_id, resolve_alias};
use crate::model::architecture::Architecture;
use crate::model::fingerprint::Origin;
use crate::ops::LowRank;

const HIGHEST_RANK: usize = 1024;

/// What PEFT puts before a layer's name in the base.
const WRAPPER: &str = "base_model.model.";

/// Options that make an adapter more than two matrices beside a layer. So does any other that is named
/// `use_*` or `*_config`, except the harmless ones.
const UNSUPPORTED: [&str; 6] = [
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
];
const HARMLESS: [&str; 3] = ["use_rslora", "eva_config", "runtime_config"];

/// Values of `init_lora_weights` that leave the base's weights as they are.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The words that end the name of a quantised or converted copy, as in `Llama-3.2-1B-unsloth-bnb-4bit`.
const COPY_SUFFIXES: [&str; 14] = [
    "unsloth", "bnb", "4bit", "8bit", "nf4", "int4", "int8", "gptq", "awq", "fp8", "fp16", "bf16",
    "fp32", "hf",
];

const RIGHT_BASE: &str = "use the base that the adapter was made for";
const MERGE: &str = "merge the adapter into its base with PEFT's merge_and_unload(), and save that";

/// The Model that an adapter was trained on.
pub(in crate::model) struct BaseModel {
    /// A Hub id or a folder.
    pub id: String,
    pub revision: Option<String>,
}

/// An `adapter_config.json` whose options are all supported.
pub(in crate::model) struct LoraConfig {
    file: Config,
    alpha: f64,
    /// `alpha_pattern`: the first match overrides `alpha` for a layer.
    alphas: Vec<(Regex, f64)>,
    is_rank_stabilised: bool,
}

impl LoraConfig {
    pub fn read(source: &ModelSource) -> Result<Self> {
        let config = source.adapter_config()?;
        if let Some((key, value)) =
            config.entries().find(|(key, value)| !is_supported(&config, key, value))
        {
            let kind = if key == "use_dora" { " (DoRA)" } else { "" };
            let value = value.to_string();
            return Err(config.error(format!("{key}: {value:.60}{kind} is not supported: {MERGE}")));
        }
        let alpha = |(pattern, alpha): (&String, &Value)| {
            let layers = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok();
            let problem = || {
                format!("alpha_pattern's entry {pattern} must map a regular expression to a number")
            };
            layers.zip(alpha.as_f64()).ok_or_else(|| config.error(problem()))
        };
        Ok(Self {
            alpha: config.get("lora_alpha")?.unwrap_or(8.0),
            alphas: config.part(&["alpha_pattern"])?.entries().map(alpha).collect::<Result<_>>()?,
            is_rank_stabilised: config.get("use_rslora")? == Some(true),
            file: config,
        })
    }

    pub fn base(&self) -> Result<Option<BaseModel>> {
        let name = self.file.get::<String>("base_model_name_or_path")?;
        let (id, revision) = (name.filter(|name| !name.is_empty()), self.file.get("revision")?);
        Ok(id.map(|id| BaseModel { id: resolve_alias(id), revision }))
    }

    /// The base that the adapter names, if the `model` has another name.
    fn other_base(&self, model: &str) -> Result<Option<BaseModel>> {
        let model = original_name(model);
        // Some who publish GGUF files put the first owner's name before the Model's.
        let is_same = |base: &BaseModel| {
            [base.id.clone(), base.id.replace('/', "_")].iter().any(|id| original_name(id) == model)
        };
        Ok(self.base()?.filter(|base| !is_same(base)))
    }

    /// Two ids on the Hub with different names are different Models.
    pub fn check_base_name(&self, model: &ModelSource) -> Result<()> {
        match self.other_base(&model.name())? {
            Some(base) if is_hub_id(&base.id) && matches!(model, ModelSource::Hub(_)) => {
                Err(self.wrong_base(&base.id, &model.name(), ""))
            }
            _ => Ok(()),
        }
    }

    /// The name of a folder or file proves nothing, so the `model`'s `weights` are compared with those of
    /// the named base, if that base is on this machine.
    pub fn check_base_weights(&self, model: &str, weights: &Checkpoint) -> Result<()> {
        let Some(BaseModel { id: base, revision }) = self.other_base(model)? else { return Ok(()) };
        let compare = || {
            let options = hub::Options { revision, offline: true, ..hub::Options::default() };
            safetensors::open(&ModelSource::open(&base, &options)?.weights()?)?.resembles(weights)
        };
        match compare() {
            Ok(Some(true)) => {}
            Ok(Some(false)) => return Err(self.wrong_base(&base, model, ", whose weights differ")),
            Ok(None) | Err(_) => tracing::warn!(
                "{}: the adapter was made for {base}, whose weights are not here to compare with \
                 those of {model}",
                self.file.path.display()
            ),
        }
        Ok(())
    }

    fn wrong_base(&self, base: &str, model: &str, evidence: &str) -> InferenceError {
        self.file.error(format!(
            "the adapter was made for {base}, not for {model}{evidence}: use that base, or correct \
             base_model_name_or_path"
        ))
    }

    fn scale(&self, layer: &str, rank: usize) -> f32 {
        let own = self.alphas.iter().find(|(layers, _)| layers.is_match(layer));
        let (alpha, rank) = (own.map_or(self.alpha, |(_, alpha)| *alpha), rank as f64);
        (alpha / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32
    }
}

/// A Model's name without its owner or parent folders, and without the marks of a quantised copy. QLoRA
/// trains on such a copy, and the adapter is then meant for the full weights.
fn original_name(id_or_path: &str) -> String {
    let parts = id_or_path.trim_end_matches('/').rsplit('/');
    // A snapshot in the Hub cache is at `models--owner--name/snapshots/commit`.
    let cached = parts.clone().find_map(|part| part.strip_prefix("models--")?.split_once("--"));
    let name = cached.map(|(_, name)| name).or(parts.clone().next()).unwrap_or_default();
    let gguf = r"([-._](i1|i?q\d\w*|b?f16|f32))*(-\d{5}-of-\d{5})?[-._]gguf$";
    let name = Regex::new(gguf)
        .expect("the regex is valid")
        .replace(&name.to_lowercase(), "")
        .into_owned();
    // Meta has published the same weights with and without this prefix.
    let mut name = name.strip_prefix("meta-").unwrap_or(&name);
    while let Some((rest, suffix)) = name.rsplit_once(['-', '_'])
        && COPY_SUFFIXES.contains(&suffix)
    {
        name = rest;
    }
    name.to_owned()
}

fn is_supported(config: &Config, key: &str, value: &Value) -> bool {
    match key {
        "peft_type" => value == "LORA",
        "task_type" => value.is_null() || value == "CAUSAL_LM",
        "bias" => value == "none",
        "init_lora_weights" => value.as_str().is_none_or(|init| PLAIN_INITS.contains(&init)),
        _ if HARMLESS.contains(&key) => true,
        _ if UNSUPPORTED.contains(&key) || key.starts_with("use_") || key.ends_with("_config") => {
            config.require_unset(key).is_ok()
        }
        _ => true,
    }
}

/// An opened adapter.
pub(in crate::model) struct Lora {
    pub config: LoraConfig,
    weights: PathBuf,
    checkpoint: Checkpoint,
    pub origin: Origin,
}

impl Lora {
    pub fn open(source: &ModelSource, config: LoraConfig) -> Result<Self> {
        let weights = source.adapter_weights()?;
        let origin = Origin::note([&config.file.path, &weights].map(Some), source);
        let checkpoint = safetensors::open(std::slice::from_ref(&weights))?;
        Ok(Self { config, weights, checkpoint, origin })
    }

    /// Each weight is kept in FP32, and in BF16 for drafts.
    pub fn loaded_bytes(&self) -> f64 {
        let count = |shape: Vec<usize>| shape.iter().product::<usize>() as f64;
        6.0 * self.checkpoint.shapes().into_values().map(count).sum::<f64>()
    }

    /// The update to each linear layer of `base`: layer by layer, in the order of
    /// [`Architecture::projections`].
    pub fn updates(&self, base: &Architecture) -> Result<Vec<Option<LowRank>>> {
        let (mut unused, names) = (self.checkpoint.shapes(), &base.names);
        let has_root =
            unused.keys().any(|name| name.starts_with(&format!("{WRAPPER}{}", names.root)));
        let root = if has_root { names.root } else { "" };
        let (mut updates, shapes) = (Vec::new(), unused.clone());
        for index in 0..base.layers.len() {
            for projection in base.projections(index).iter() {
                let prefix = match projection.is_outside_layers {
                    true => root.into(),
                    false => format!("{root}{}.{index}.", names.layers),
                };
                updates.push(self.update(&prefix, projection, &shapes, &mut unused)?);
            }
        }
        match unused.keys().next() {
            Some(name) => Err(self.error(format!(
                "{name} belongs to no attention or MLP layer of this base: {RIGHT_BASE}, or {MERGE}"
            ))),
            None if updates.iter().all(Option::is_none) => {
                Err(self.error("the adapter has no tensors".into()))
            }
            None => Ok(updates),
        }
    }

    /// The update to a fused `projection`: its parts' `lora_A` stacked, and their `lora_B` block-diagonal.
    fn update(
        &self,
        prefix: &str,
        projection: &Projection,
        shapes: &BTreeMap<String, Vec<usize>>,
        unused: &mut BTreeMap<String, Vec<usize>>,
    ) -> Result<Option<LowRank>> {
        let (inputs, mut down, mut up_rows) = (projection.inputs, Vec::new(), Vec::new());
        for &(part, outputs) in &projection.parts {
            let name = format!("{prefix}{part}");
            let [a, b] = ["A", "B"].map(|matrix| format!("{WRAPPER}{name}.lora_{matrix}.weight"));
            let mut shape_of = |name| {
                unused.remove(name);
                shapes.get(name).cloned()
            };
            let Some(a_shape) = shape_of(&a) else {
                up_rows.extend(vec![Vec::new(); outputs]);
                continue;
            };
            let rank = a_shape.first().copied().unwrap_or(0);
            let b_shape = shape_of(&b).unwrap_or_default();
            if a_shape != [rank, inputs] || b_shape != [outputs, rank] {
                return Err(self.error(format!(
                    "the matrices for {name} are {a_shape:?} and {b_shape:?}, but this base has \
                     {inputs} inputs and {outputs} outputs there: {RIGHT_BASE}"
                )));
            }
            if !(1..=HIGHEST_RANK).contains(&rank) {
                let problem =
                    format!("{name} has rank {rank}, outside 1 to {HIGHEST_RANK}: {MERGE}");
                return Err(self.error(problem));
            }
            // Patterns are matched against the layer's name in the base, which may be a multimodal Model.
            let stored = self
                .checkpoint
                .stored_name(&a)
                .and_then(|a| a.strip_prefix(WRAPPER)?.strip_suffix(".lora_A.weight"));
            let (earlier_ranks, scale) =
                (down.len() / inputs, self.config.scale(stored.unwrap_or(&name), rank));
            down.extend(self.checkpoint.tensor(&a, &a_shape)?.to_vec()?);
            for row in self.checkpoint.tensor(&b, &b_shape)?.to_vec()?.chunks(rank) {
                let scaled = row.iter().map(|value| value * scale);
                up_rows.push(repeat_n(0.0, earlier_ranks).chain(scaled).collect());
            }
        }
        let rank = down.len() / inputs;
        if let Some(input_of) = &projection.input_of {
            for (at, value) in down.clone().into_iter().enumerate() {
                down[at - at % inputs + input_of(at % inputs)] = value;
            }
        }
        up_rows.iter_mut().for_each(|row| row.resize(rank, 0.0));
        Ok((rank > 0).then(|| LowRank { rank, down, up: projection.reorder(up_rows.concat()) }))
    }

    fn error(&self, problem: String) -> InferenceError {
        file_error(&self.weights, problem)
    }
}
