//! A Model's stored tensors, read in pieces.
//!
//! Mapping a file would double the peak memory, since every backend makes its own copy, and would
//! turn a file that shrinks under us into a crash.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::error::{InferenceError, Result};
use crate::hub::files::{file_error, unreadable};
use crate::hub::gguf::Encoding;
use crate::ops::{Backend, Format, Matrix, Order, Precision, Quantization, Stored};

/// Maps the index of a row to where that row is stored.
pub(in crate::model) type StoredRow = Arc<dyn Fn(usize) -> usize + Send + Sync>;

pub(in crate::model) struct Checkpoint {
    /// Never empty.
    pub(super) shards: Vec<Shard>,
    /// By the names that transformers gives them.
    pub(super) tensors: BTreeMap<String, TensorInfo>,
    pub(super) container: Container,
    /// The end of the name of a table that is read a row at a time, and so takes no memory.
    pub on_demand: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Container {
    Safetensors,
    /// `gain_shift` is what the converter added to each norm's weights.
    Gguf {
        gain_shift: f32,
    },
}

pub(super) struct Shard {
    pub path: PathBuf,
    pub file: File,
}

#[derive(Clone)]
pub(super) struct TensorInfo {
    /// The name in the file.
    pub name: String,
    pub shard: usize,
    /// The offset in that file.
    pub start: u64,
    pub shape: Vec<usize>,
    /// The error is the name of a type that cannot be read.
    pub encoding: Result<Encoding, String>,
    /// Maps transformers' row to the file's, if the orders differ.
    pub stored_row: Option<StoredRow>,
}

impl TensorInfo {
    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn format(&self) -> Format {
        if let Ok(Encoding::Floats(format)) = self.encoding { format } else { Format::F32 }
    }

    fn quantization(&self) -> Option<Quantization> {
        if let Ok(Encoding::Blocks(kind)) = self.encoding { Some(kind) } else { None }
    }

    /// The bytes that it takes on the `backend`.
    fn loaded_bytes(&self, backend: &dyn Backend) -> f64 {
        match self.quantization().filter(|_| backend.precision() == Precision::Quantized) {
            Some(kind) => kind.bytes(self.count()) as f64,
            None => self.count() as f64 * backend.weight_bytes(self.format()) as f64,
        }
    }
}

impl Checkpoint {
    fn weights(&self) -> impl Iterator<Item = &TensorInfo> {
        let is_loaded = |name: &str| self.on_demand.as_ref().is_none_or(|end| !name.ends_with(end));
        // Attention masks have four dimensions, and are never read.
        self.tensors
            .iter()
            .filter(move |(name, info)| info.shape.len() <= 2 && is_loaded(name))
            .map(|(_, info)| info)
    }

    fn largest(&self) -> Option<&TensorInfo> {
        self.weights().max_by_key(|info| info.count())
    }

    pub fn is_quantized(&self) -> bool {
        self.weights().any(|info| info.quantization().is_some())
    }

    /// About how many bits a pass on the `backend` reads for each weight: 4, 8, 16 or 32.
    pub fn weight_bits(&self, backend: &dyn Backend) -> usize {
        if backend.precision() != Precision::Quantized {
            return 8 * backend
                .weight_bytes(self.largest().map_or(Format::F32, TensorInfo::format));
        }
        let count: usize = self.weights().map(TensorInfo::count).sum();
        if 8.0 * self.loaded_bytes(backend) < 6.5 * count as f64 { 4 } else { 8 }
    }

    /// The bytes that `backend` needs to load these tensors.
    pub fn loaded_bytes(&self, backend: &dyn Backend) -> f64 {
        // Int8 holds one tensor unquantised while it quantises that tensor.
        let held = self.largest().filter(|_| backend.precision() == Precision::Int8);
        let held = held.map_or(0, |info| info.count() * size_of::<f32>());
        self.weights().map(|info| info.loaded_bytes(backend)).sum::<f64>() + held as f64
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The name that a tensor has in its file.
    pub fn stored_name(&self, name: &str) -> Option<&str> {
        Some(&self.tensors.get(name)?.name)
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        self.tensors.iter().map(|(name, info)| (name.clone(), info.shape.clone())).collect()
    }

    fn remedy(&self) -> &'static str {
        match self.container {
            Container::Safetensors => "use the config.json that was saved with these weights",
            Container::Gguf { .. } => "download or convert the Model again",
        }
    }

    /// The error for weights that do not fit their configuration.
    pub fn mismatch(&self, problem: impl Display) -> InferenceError {
        file_error(&self.shards[0].path, format!("{problem}: {}", self.remedy()))
    }

    /// Whether `other` holds the same weights, perhaps rounded to another format. The start of each
    /// tensor is compared, but of a GGUF file only the vectors, which are never quantised. `None` if the
    /// two have no readable tensor in common.
    pub fn resembles(&self, other: &Self) -> Result<Option<bool>> {
        const SAMPLE: usize = 4096;
        let (most_dimensions, shift) = match other.container {
            Container::Safetensors => (2, 0.0),
            Container::Gguf { gain_shift } => (1, gain_shift),
        };
        // Twice the rounding error of BF16, and of F16 near zero.
        let is_close =
            |(a, b): (&f32, &f32)| (a + shift - b).abs() <= a.abs() / 128.0 + 1e-7 || a == b;
        let mut verdict = None;
        for (name, shape) in
            self.shapes().into_iter().filter(|(_, shape)| shape.len() <= most_dimensions)
        {
            // A GGUF file, and a Model saved without its head, lack the prefix of the backbone's names.
            let bare = name.split_once('.').map_or("", |(_, bare)| bare);
            let theirs = other.tensor(&name, &shape).or_else(|_| other.tensor(bare, &shape));
            let (Ok(ours), Ok(theirs)) = (self.tensor(&name, &shape), theirs) else { continue };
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
        let Some(info) = self.tensors.get(name) else {
            return Err(self.mismatch(format!("there is no tensor {name}")));
        };
        let (shard, name) = (&self.shards[info.shard], &info.name);
        let problem = match &info.encoding {
            _ if info.shape != shape => {
                format!("{name} has shape {:?}, not {shape:?}: {}", info.shape, self.remedy())
            }
            Err(kind) => format!("{name} is {kind}: save the Model as F32, F16 or BF16"),
            &Ok(encoding) => return Ok(StoredTensor { shard, info, encoding }),
        };
        Err(file_error(&shard.path, problem))
    }
}

pub(in crate::model) struct StoredTensor<'a> {
    shard: &'a Shard,
    info: &'a TensorInfo,
    encoding: Encoding,
}

/// A tensor that can still be read after its checkpoint is dropped.
pub(in crate::model) struct DetachedTensor {
    shard: Shard,
    info: TensorInfo,
    encoding: Encoding,
}

impl DetachedTensor {
    pub fn stored(&self) -> StoredTensor<'_> {
        StoredTensor { shard: &self.shard, info: &self.info, encoding: self.encoding }
    }
}

impl StoredTensor<'_> {
    pub fn detach(&self) -> Result<DetachedTensor> {
        let Shard { path, file } = self.shard;
        let file = file.try_clone().map_err(|error| unreadable(path, error))?;
        let shard = Shard { path: path.clone(), file };
        Ok(DetachedTensor { shard, info: self.info.clone(), encoding: self.encoding })
    }

    pub fn count(&self) -> usize {
        self.info.count()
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

    /// The values in a row. A vector has a row for each value.
    fn row_length(&self) -> usize {
        self.info.shape.iter().skip(1).product()
    }

    /// Fills `out` with the bytes of the values from `start` on, which must be whole units.
    fn read_bytes(&self, mut start: usize, mut out: &mut [u8]) -> Result<()> {
        const { assert!(cfg!(target_endian = "little"), "the files are little-endian") };
        let Shard { path, file } = self.shard;
        let read = |start, out: &mut [u8]| {
            let offset = self.info.start + self.encoding.bytes(start) as u64;
            file.read_exact_at(out, offset).map_err(|error| unreadable(path, error))
        };
        let Some(stored_row) = &self.info.stored_row else { return read(start, out) };
        let length = self.row_length();
        if !length.is_multiple_of(self.encoding.unit()) {
            return Err(file_error(
                path,
                format!("the vector {} must not be quantised", self.info.name),
            ));
        }
        while !out.is_empty() {
            let (row, column) = (start / length, start % length);
            let (piece, rest) =
                out.split_at_mut(out.len().min(self.encoding.bytes(length - column)));
            read(stored_row(row) * length + column, piece)?;
            (start, out) = ((row + 1) * length, rest);
        }
        Ok(())
    }
}

impl Stored for StoredTensor<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        match self.encoding {
            Encoding::Floats(Format::F32) => {
                self.read_bytes(start, bytemuck::cast_slice_mut(out))?
            }
            Encoding::Floats(format) => {
                let mut halves = vec![0_u16; out.len()];
                self.read_bytes(start, bytemuck::cast_slice_mut(&mut halves))?;
                match format {
                    Format::F16 => halves.reinterpret_cast::<f16>().convert_to_f32_slice(out),
                    _ => halves.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
                }
            }
            Encoding::Blocks(kind) => {
                const PIECE: usize = 1 << 16;
                for (start, out) in (start..).step_by(PIECE).zip(out.chunks_mut(PIECE)) {
                    let skipped = start % kind.unit();
                    let mut blocks =
                        vec![0; kind.bytes((skipped + out.len()).next_multiple_of(kind.unit()))];
                    self.read_bytes(start - skipped, &mut blocks)?;
                    out.copy_from_slice(&kind.widen(&blocks)?[skipped..][..out.len()]);
                }
            }
        }
        Ok(())
    }

    fn format(&self) -> Format {
        self.info.format()
    }

    fn quantization(&self, _row: usize) -> Option<Quantization> {
        self.info.quantization()
    }

    fn read_blocks(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        self.read_bytes(first_row * self.row_length(), out)
    }
}
