//! The headers of safetensors files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::checkpoint::{Checkpoint, Container, Shard, TensorInfo};
use crate::error::{InferenceError, Result};
use crate::hub::files::{file_error, unreadable};
use crate::hub::gguf::Encoding;
use crate::ops::Format;

/// The format's own limit on a header.
const LARGEST_HEADER: u64 = 100_000_000;

/// The parts of a checkpoint that text never passes through: other media's, and the multi-token head.
const UNUSED: [&str; 7] = [
    "vision_tower",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "mtp",
];

/// The name that a tensor, or an adapter's, would have in a checkpoint of text alone. `None` if it would not be there.
fn text_name(name: &str) -> Option<String> {
    let mut parts = name.split('.').skip_while(|part| ["base_model", "model"].contains(part));
    let is_used = parts.next().is_none_or(|first| !UNUSED.contains(&first));
    // transformers renames LFM3's gate as it loads, and so adapters have the other name.
    is_used.then(|| {
        name.replacen("language_model.", "", 1).replace("self_attn.g_proj.", "self_attn.gate_proj.")
    })
}

/// `paths` must not be empty. Of two tensors with one name, the later is used.
pub(in crate::model) fn open(paths: &[PathBuf]) -> Result<Checkpoint> {
    let (mut shards, mut tensors) = (Vec::new(), BTreeMap::new());
    for (shard, path) in paths.iter().enumerate() {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let (header, data_start) = read_header(path, &file)?;
        for (name, info) in header.tensors() {
            let encoding = match info.dtype {
                Dtype::F32 => Ok(Encoding::Floats(Format::F32)),
                Dtype::F16 => Ok(Encoding::Floats(Format::F16)),
                Dtype::BF16 => Ok(Encoding::Floats(Format::Bf16)),
                other => Err(other.to_string()),
            };
            let (start, shape) = (data_start + info.data_offsets.0 as u64, info.shape.clone());
            if let Some(ours) = text_name(&name) {
                tensors.insert(
                    ours,
                    TensorInfo { name, shard, start, shape, encoding, stored_row: None },
                );
            }
        }
        shards.push(Shard { path: path.clone(), file });
    }
    Ok(Checkpoint { shards, tensors, container: Container::Safetensors, on_demand: None })
}

/// The header, and where the data starts.
fn read_header(path: &Path, file: &File) -> Result<(Metadata, u64)> {
    let damaged = |problem: &dyn Display| {
        file_error(path, format!("{problem}: delete it and copy or download the Model again"))
    };
    let size = file.metadata().map_err(|error| unreadable(path, error))?.len();
    let read = |start: u64, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, start).map_err(|error| unreadable(path, error))?;
        Ok::<_, InferenceError>(bytes)
    };

    let opening = read(0, size.min(8))?;
    if opening == b"version " {
        return Err(file_error(path, "a Git LFS pointer, not weights: run `git lfs pull`"));
    }
    let header_length = opening.try_into().map_or(u64::MAX, u64::from_le_bytes);
    if header_length > LARGEST_HEADER {
        return Err(damaged(&"not a safetensors file"));
    }
    let data_start = 8 + header_length;
    if data_start > size {
        return Err(damaged(&format_args!("truncated at {size} bytes, inside its header")));
    }
    let header: Metadata = serde_json::from_slice(&read(8, header_length)?)
        .map_err(|error| damaged(&format_args!("corrupt header ({error})")))?;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if size != expected {
        let state = if size < expected { "truncated" } else { "corrupt" };
        return Err(damaged(&format_args!("{state}, {size} bytes instead of {expected}")));
    }
    Ok((header, data_start))
}
