//! A GGUF file's tensors under transformers' names, with the rows in transformers' order.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use super::checkpoint::{Checkpoint, Container, Shard, StoredRow, TensorInfo};
use crate::error::Result;
use crate::hub::files::{file_error, unreadable};
use crate::hub::gguf::Header;
use crate::model::architecture::{Architecture, Biases, HeadKind, NormKind};
use crate::ops::KvShape;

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
        names.iter().any(|name| stored.contains_key(&format!("blk.0.{name}.bias")))
    };
    architecture.biases = Biases {
        qkv: has(&["attn_qkv", "attn_q"]),
        attention_out: has(&["attn_output"]),
        mlp: has(&["ffn_up"]),
    };
    architecture.names.is_transposed = false;
    let gain_shift = if architecture.norm == NormKind::ZeroCentredRms { 1.0 } else { 0.0 };
    if gain_shift != 0.0 {
        architecture.norm = NormKind::Rms;
    }
    if let HeadKind::LanguageModel { tied, .. } = &mut architecture.head {
        *tied = !stored.contains_key("output.weight");
    }

    let family: String = header.metadata.get("general.architecture")?.unwrap_or_default();
    let mut tensors = BTreeMap::from_iter(stored.remove_entry(ROPE_FACTORS));
    for Role { ours, theirs, has_bias } in roles(architecture) {
        for suffix in ["weight"].into_iter().chain(has_bias.then_some("bias")) {
            let name = format!("{theirs}.{suffix}");
            let missing = || {
                header.metadata.error(format!("there is no tensor {name}: convert the Model again"))
            };
            let info = stored.remove(&name).ok_or_else(missing)?;
            let stored_row = stored_row(&family, &theirs, architecture.shape);
            tensors.insert(format!("{ours}.{suffix}"), TensorInfo { stored_row, ..info });
        }
    }
    // Without it the Model would run, and give wrong answers.
    if let Some(name) = stored.keys().next() {
        return Err(header
            .metadata
            .error(format!("the tensor {name} is not supported: use a Model without it")));
    }
    let checkpoint = Checkpoint { shards, tensors, container: Container::Gguf { gain_shift } };
    if checkpoint.has(ROPE_FACTORS) {
        let factors =
            checkpoint.tensor(ROPE_FACTORS, &[architecture.shape.head_size / 2])?.to_vec()?;
        if !factors.iter().all(|factor| factor.is_finite() && *factor > 0.0) {
            return Err(checkpoint.mismatch(format!("{ROPE_FACTORS} must be above 0")));
        }
        architecture.ropes.iter_mut().for_each(|rope| rope.divide(&factors));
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

/// A layer that the network reads, by its name in transformers and in GGUF.
struct Role {
    ours: String,
    theirs: String,
    has_bias: bool,
}

fn roles(architecture: &Architecture) -> Vec<Role> {
    let Architecture { names, embeddings, biases, .. } = architecture;
    let norm_bias = architecture.norm == NormKind::Layer;
    let head = match architecture.head {
        HeadKind::LanguageModel { names, tied: false } => Some(names[0]),
        _ => None,
    };
    let outer = [
        (Some(embeddings.tokens), "token_embd", false),
        (embeddings.positions, "position_embd", false),
        (names.final_norm, "output_norm", norm_bias),
        (head, "output", false),
    ];
    let mut each_layer = vec![
        (Some(names.attention_norm), "attn_norm", norm_bias),
        (names.qk_norms.map(|[queries, _]| queries), "attn_q_norm", false),
        (names.qk_norms.map(|[_, keys]| keys), "attn_k_norm", false),
        (Some(names.attention_out), "attn_output", biases.attention_out),
        (names.attention_out_norm, "post_attention_norm", false),
        (Some(names.mlp_norm), "ffn_norm", norm_bias),
        (names.mlp_gate, "ffn_gate", biases.mlp),
        (Some(names.mlp_up), "ffn_up", biases.mlp),
        (Some(names.mlp_down), "ffn_down", biases.mlp),
        (names.mlp_out_norm, "post_ffw_norm", false),
    ];
    let qkv =
        if names.qkv.len() == 1 { &["attn_qkv"][..] } else { &["attn_q", "attn_k", "attn_v"] };
    each_layer.extend(
        names.qkv.iter().zip(qkv).map(|(&(ours, _), &theirs)| (Some(ours), theirs, biases.qkv)),
    );

    let mut roles = Vec::new();
    let mut add = |our_prefix: &str, their_prefix: &str, list: &[(Option<&str>, &str, bool)]| {
        roles.extend(list.iter().filter_map(|&(ours, theirs, has_bias)| {
            Some(Role {
                ours: format!("{our_prefix}{}", ours?),
                theirs: format!("{their_prefix}{theirs}"),
                has_bias,
            })
        }));
    };
    add("", "", &outer);
    for index in 0..architecture.layers.len() {
        add(&format!("{}.{index}.", names.layers), &format!("blk.{index}."), &each_layer);
    }
    roles
}

/// Where llama.cpp's converter has moved each row of the `layer`, if it moves any.
fn stored_row(family: &str, layer: &str, shape: KvShape) -> Option<StoredRow> {
    let (size, half) = (shape.head_size, shape.head_size / 2);
    match (family, layer.rsplit('.').next()?) {
        // The two dimensions that rotate together become neighbours.
        ("llama" | "granite" | "smollm3", "attn_q" | "attn_k") => {
            Some(Box::new(move |row| row - row % size + row % half * 2 + row % size / half))
        }
        // All queries come first, then all keys, then all values.
        ("gptneox", "attn_qkv") => Some(Box::new(move |row| {
            row / size % 3 * shape.width() + row / (3 * size) * size + row % size
        })),
        _ => None,
    }
}
