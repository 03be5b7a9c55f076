//! A GGUF file's tensors under transformers' names, with the rows in transformers' order.

mod roles;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use self::roles::{Role, is_unused, roles, separate};
use super::checkpoint::{Checkpoint, Container, Shard, TensorInfo};
use crate::error::Result;
use crate::hub::files::{file_error, unreadable};
use crate::hub::gguf::Header;
use crate::model::architecture::{Architecture, Biases, Mixer, NormKind};
use crate::ops::{RecurrentKind, RecurrentShape};

/// Llama 3's divisors of the rotary frequencies.
const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Opens the parts at `paths`, of which the first has `header`. The `architecture` learns what only the
/// tensors show, and how the converter has changed them.
pub(in crate::model) fn open(
    paths: &[PathBuf],
    header: &Header,
    architecture: &mut Architecture,
) -> Result<Checkpoint> {
    let (shards, mut stored) = read_parts(paths, header)?;
    let has = |names: &[&str]| {
        let mut layers =
            stored.keys().filter_map(|name| name.strip_suffix(".bias")?.splitn(3, '.').nth(2));
        layers.any(|layer| names.contains(&layer))
    };
    architecture.biases = Biases {
        qkv: has(&["attn_qkv", "attn_q"]),
        attention_out: has(&["attn_output"]),
        mlp: has(&["ffn_up"]),
        recurrent: has(&["shortconv.in_proj"]),
    };
    architecture.names.recurrent.has_log_rates = false;
    for layer in &mut architecture.layers {
        if let Mixer::Recurrent(RecurrentShape { kind: RecurrentKind::GatedDelta(delta), .. }) =
            &mut layer.mixer
        {
            delta.has_tiled_output = true;
        }
    }
    architecture.names.is_transposed = false;
    let gain_shift = if architecture.norm == NormKind::ZeroCentredRms { 1.0 } else { 0.0 };
    if gain_shift != 0.0 {
        architecture.norm = NormKind::Rms;
    }
    if let Some(head) = &mut architecture.lm_head {
        head.tied = !stored.contains_key("output.weight");
    }

    let family: String = header.metadata.get("general.architecture")?.unwrap_or_default();
    let mut tensors = BTreeMap::from_iter(stored.remove_entry(ROPE_FACTORS));
    separate(&mut stored, architecture);
    for Role { ours, theirs, stored_row } in roles(&family, architecture) {
        let missing = || {
            header.metadata.error(format!("there is no tensor {theirs}: convert the Model again"))
        };
        let mut info = stored.remove(&theirs).ok_or_else(missing)?;
        // The converter drops a convolution's middle dimension, which is 1.
        if ours.ends_with(&format!(".{}.weight", architecture.names.recurrent.convolution)) {
            info.shape.insert(info.shape.len().min(1), 1);
        }
        tensors.insert(ours, TensorInfo { stored_row, ..info });
    }
    let extra: usize = header.metadata.get(&format!("{family}.nextn_predict_layers"))?.unwrap_or(0);
    stored.retain(|name, _| !is_unused(name, architecture, extra));
    // Without it the Model would run, and give wrong answers.
    if let Some(name) = stored.keys().next() {
        return Err(header
            .metadata
            .error(format!("the tensor {name} is not supported: use a Model without it")));
    }
    let checkpoint =
        Checkpoint { shards, tensors, container: Container::Gguf { gain_shift }, on_demand: None };
    // The factors are for the layers that see all positions.
    if let Some(rope) = architecture.ropes.first_mut().filter(|_| checkpoint.has(ROPE_FACTORS)) {
        let factors = checkpoint.tensor(ROPE_FACTORS, &[rope.pairs()])?.to_vec()?;
        if !factors.iter().all(|factor| factor.is_finite() && *factor > 0.0) {
            return Err(checkpoint.mismatch(format!("{ROPE_FACTORS} must be above 0")));
        }
        rope.divide(&factors);
    }
    Ok(checkpoint)
}

/// The open parts, and their tensors by the names in the file.
fn read_parts(
    paths: &[PathBuf],
    first: &Header,
) -> Result<(Vec<Shard>, BTreeMap<String, TensorInfo>)> {
    let parts: usize = first.metadata.get("split.count")?.unwrap_or(1);
    if parts.max(1) != paths.len() {
        let problem = format!(
            "the Model has {parts} parts: keep them in one folder, named as in NAME-00001-of-{parts:05}.gguf"
        );
        return Err(first.metadata.error(problem));
    }
    let (mut shards, mut tensors) = (Vec::new(), BTreeMap::new());
    for (shard, path) in paths.iter().enumerate() {
        let damaged = |problem| {
            file_error(path, format!("{problem}: delete it and copy or download the Model again"))
        };
        let own = (shard > 0).then(|| Header::read(path)).transpose()?;
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let size = file.metadata().map_err(|error| unreadable(path, error))?.len();
        let mut entries = own.as_ref().unwrap_or(first).tensors()?;
        entries.sort_by_key(|entry| entry.start);
        let mut end = 0;
        for entry in entries {
            let (name, start) = (&entry.name, entry.start);
            let (shape, encoding) = (entry.shape.clone(), Ok(entry.encoding));
            let info =
                TensorInfo { name: name.clone(), shard, start, shape, encoding, stored_row: None };
            if start < end || tensors.insert(name.clone(), info).is_some() {
                return Err(damaged(format!("corrupt, since {name} overlaps another tensor")));
            }
            end = start.saturating_add(entry.encoding.bytes(entry.shape.iter().product()) as u64);
        }
        if end > size {
            return Err(damaged(format!("truncated, {size} bytes instead of {end}")));
        }
        shards.push(Shard { path: path.clone(), file });
    }
    Ok((shards, tensors))
}
