//! Tensors in safetensors files, read in pieces.
//!
//! Mapping a file would double the peak memory, since every backend makes its own copy, and would
//! turn a file that shrinks under us into a crash.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{InferenceError, Result};
use crate::hub::files::{file_error, unreadable};
use crate::ops::{Backend, Format, Matrix, Order, Precision, Stored};

/// The format's own limit on a header.
const LARGEST_HEADER: u64 = 100_000_000;

const MISMATCH: &str = "use the config.json that was saved with these weights";

pub(in crate::model) struct Checkpoint {
    shards: Vec<Shard>,
}

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Checkpoint {
    /// `paths` must not be empty.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Ok(Self { shards: paths.iter().map(|path| Shard::open(path)).collect::<Result<_>>()? })
    }

    /// Each tensor's element count and format.
    fn sizes(&self) -> impl Iterator<Item = (usize, Format)> {
        let tensors = self.shards.iter().flat_map(|shard| shard.header.tensors().into_values());
        // Attention masks have four dimensions, and are never read.
        let weights = tensors.filter(|info| info.shape.len() <= 2);
        weights.map(|info| (info.shape.iter().product(), format_of(info)))
    }

    fn largest(&self) -> (usize, Format) {
        self.sizes().max_by_key(|(count, _)| *count).unwrap_or((0, Format::F32))
    }

    /// The format of its largest tensor.
    pub fn format(&self) -> Format {
        self.largest().1
    }

    /// The bytes that `backend` needs to load these tensors.
    pub fn loaded_bytes(&self, backend: &dyn Backend) -> f64 {
        let bytes = |(count, format)| count as f64 * backend.weight_bytes(format) as f64;
        // Int8 holds one tensor unquantised while it quantises that tensor.
        let is_int8 = backend.precision() == Precision::Int8;
        let held = if is_int8 { self.largest().0 * size_of::<f32>() } else { 0 };
        self.sizes().map(bytes).sum::<f64>() + held as f64
    }

    pub fn has(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.header.info(name).is_some())
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let tensors = self.shards.iter().flat_map(|shard| shard.header.tensors());
        tensors.map(|(name, info)| (name, info.shape.clone())).collect()
    }

    /// The error for weights that do not fit their configuration.
    pub fn mismatch(&self, problem: impl Display) -> InferenceError {
        file_error(&self.shards[0].path, format!("{problem}: {MISMATCH}"))
    }

    /// Whether `other` holds the same weights, perhaps rounded to another format. The start of each
    /// tensor is compared. `None` if the two have no readable tensor in common.
    pub fn resembles(&self, other: &Self) -> Result<Option<bool>> {
        const SAMPLE: usize = 4096;
        // Twice the rounding error of BF16, and of F16 near zero.
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= a.abs() / 128.0 + 1e-7 || a == b;
        let mut verdict = None;
        for (name, shape) in self.shapes().into_iter().filter(|(_, shape)| shape.len() <= 2) {
            let (Ok(ours), Ok(theirs)) = (self.tensor(&name, &shape), other.tensor(&name, &shape))
            else {
                continue;
            };
            let [mut our_values, mut their_values] =
                [(); 2].map(|()| vec![0.0; SAMPLE.min(ours.count())]);
            ours.read(0, &mut our_values)?;
            theirs.read(0, &mut their_values)?;
            if !our_values.iter().zip(&their_values).all(is_close) {
                return Ok(Some(false));
            }
            verdict = Some(true);
        }
        Ok(verdict)
    }

    /// The tensor `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let shard = self.shards.iter().rfind(|shard| shard.header.info(name).is_some());
        let shard = shard.unwrap_or(&self.shards[0]);
        let problem = match shard.header.info(name) {
            None => format!("there is no tensor {name}: {MISMATCH}"),
            Some(info) if info.shape != shape => {
                format!("{name} has shape {:?}, not {shape:?}: {MISMATCH}", info.shape)
            }
            Some(info) if !matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) => {
                format!("{name} is {}: save the Model as F32, F16 or BF16", info.dtype)
            }
            Some(info) => return Ok(StoredTensor { shard, info }),
        };
        Err(file_error(&shard.path, problem))
    }
}

fn format_of(info: &TensorInfo) -> Format {
    match info.dtype {
        Dtype::BF16 => Format::Bf16,
        Dtype::F16 => Format::F16,
        _ => Format::F32,
    }
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let damaged = |problem: &dyn Display| {
            file_error(path, format!("{problem}: delete it and copy or download the Model again"))
        };
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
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
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }
}

pub(in crate::model) struct StoredTensor<'a> {
    shard: &'a Shard,
    info: &'a TensorInfo,
}

impl StoredTensor<'_> {
    pub fn count(&self) -> usize {
        self.info.shape.iter().product()
    }

    /// Whether `other`, which has the same shape, has the same values.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        const PIECE: usize = 1 << 16;
        if std::ptr::eq(self.info, other.info) {
            return Ok(true);
        }
        let (mut ours, mut theirs) = (vec![0.0; PIECE], vec![0.0; PIECE]);
        for start in (0..self.count()).step_by(PIECE) {
            let length = PIECE.min(self.count() - start);
            self.read(start, &mut ours[..length])?;
            other.read(start, &mut theirs[..length])?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.count()];
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// This two-dimensional tensor as a matrix with a row for each output.
    pub fn matrix(&self) -> Matrix<'_> {
        let (outputs, inputs) = (self.info.shape[0], self.info.shape[1]);
        Matrix { values: self, inputs, outputs, order: Order::OutputsByInputs }
    }

    fn read_raw<T: bytemuck::Pod>(&self, start: usize, out: &mut [T]) -> Result<()> {
        const { assert!(cfg!(target_endian = "little"), "safetensors files are little-endian") };
        let Shard { path, file, data_start, .. } = self.shard;
        let offset = data_start + (self.info.data_offsets.0 + start * size_of::<T>()) as u64;
        file.read_exact_at(bytemuck::cast_slice_mut(out), offset)
            .map_err(|error| unreadable(path, error))
    }
}

impl Stored for StoredTensor<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        use half::slice::HalfBitsSliceExt;

        if self.info.dtype == Dtype::F32 {
            return self.read_raw(start, out);
        }
        let mut halves = vec![0_u16; out.len()];
        self.read_raw(start, &mut halves)?;
        if self.info.dtype == Dtype::F16 {
            halves.reinterpret_cast::<f16>().convert_to_f32_slice(out);
        } else {
            halves.reinterpret_cast::<bf16>().convert_to_f32_slice(out);
        }
        Ok(())
    }

    fn format(&self) -> Format {
        format_of(self.info)
    }
}
