//! The header of a GGUF file: its metadata, and where its tensors are.
//!
//! Candle's reader is not used. It believes lengths of up to 1 GiB, divides by any alignment, needs the
//! whole file, and names an unknown tensor type only by its number.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::{file_error, unreadable};
use crate::ops::{Format, Quantization};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";

/// A header does not state its length, so ever more of the file is read. Real headers have up to 16 MiB.
const READS: [usize; 3] = [2 << 20, 16 << 20, 64 << 20];

const MOST_KEYS: u64 = 1024;
const MOST_TENSORS: u64 = 65_536;
const LONGEST_LIST: u64 = 1 << 21;
const LONGEST_NAME: usize = 256;

/// Lists of numbers up to this length are in [`Header::metadata`] too.
const SHORT_LIST: usize = 256;

const STRING: u32 = 8;
const LIST: u32 = 9;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Floats(Format),
    Blocks(Quantization),
}

impl Encoding {
    /// From ggml's number for the type. The error is the type's name.
    fn of(number: u32) -> Result<Self, String> {
        const OTHERS: [&str; 35] = [
            "Q8_1", "Q2_K", "Q3_K", "", "", "", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
            "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M", "",
            "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4",
            "Q1_0", "Q2_0", "F8_E4M3",
        ];
        Ok(match number {
            0 => Self::Floats(Format::F32),
            1 => Self::Floats(Format::F16),
            30 => Self::Floats(Format::Bf16),
            2 => Self::Blocks(Quantization::Q4_0),
            3 => Self::Blocks(Quantization::Q4_1),
            6 => Self::Blocks(Quantization::Q5_0),
            7 => Self::Blocks(Quantization::Q5_1),
            8 => Self::Blocks(Quantization::Q8_0),
            12 => Self::Blocks(Quantization::Q4_K),
            13 => Self::Blocks(Quantization::Q5_K),
            14 => Self::Blocks(Quantization::Q6_K),
            _ => {
                let name =
                    OTHERS.get(number.wrapping_sub(9) as usize).filter(|name| !name.is_empty());
                return Err(name.map_or(format!("type {number}"), |name| name.to_string()));
            }
        })
    }

    /// The values that are stored together.
    pub fn unit(self) -> usize {
        if let Self::Blocks(kind) = self { kind.unit() } else { 1 }
    }

    /// The bytes of `count` values, which must be whole units.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Floats(format) => count * format.bytes(),
            Self::Blocks(kind) => kind.bytes(count),
        }
    }
}

pub(crate) struct TensorEntry {
    pub name: String,
    /// Row-major, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    /// From the start of the file.
    pub start: u64,
}

pub(crate) struct Header {
    pub metadata: Config,
    /// Each tensor, or why it is not supported.
    tensors: Vec<Result<TensorEntry, String>>,
    lists: HashMap<String, List>,
    bytes: Vec<u8>,
}

/// A list that stays in the header's bytes until it is asked for.
struct List {
    kind: u32,
    count: usize,
    start: usize,
}

enum Fault {
    /// The bytes end inside the header.
    Short,
    Corrupt(String),
    Unsupported(String),
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, |count| {
            let mut bytes = Vec::new();
            let read =
                File::open(path).and_then(|file| file.take(count as u64).read_to_end(&mut bytes));
            read.map(|_| bytes).map_err(|error| unreadable(path, error))
        })
    }

    /// `start` gives so many bytes from the start of the file, or all if there are fewer.
    pub(super) fn parse(path: &Path, start: impl Fn(usize) -> Result<Vec<u8>>) -> Result<Self> {
        let mut problem = format!("its header is over the limit of {} MiB", READS[2] >> 20);
        for count in READS {
            let mut bytes = start(count)?;
            let mut cursor = Cursor { bytes: &bytes, at: 0 };
            problem = match cursor.header(path) {
                Ok(header) => {
                    bytes.truncate(cursor.at);
                    bytes.shrink_to_fit();
                    return Ok(Self { bytes, ..header });
                }
                Err(Fault::Short) if bytes.len() == count => continue,
                Err(Fault::Short) => {
                    format!("truncated at {} bytes, inside its header", bytes.len())
                }
                Err(Fault::Corrupt(problem)) => problem,
                Err(Fault::Unsupported(problem)) => return Err(file_error(path, problem)),
            };
            break;
        }
        Err(file_error(path, format!("{problem}: delete it and copy or download the Model again")))
    }

    /// Fails if a tensor is not supported. An unknown architecture explains that better, so check it first.
    pub fn tensors(&self) -> Result<Vec<&TensorEntry>> {
        self.tensors
            .iter()
            .map(|tensor| tensor.as_ref().map_err(|why| self.metadata.error(why)))
            .collect()
    }

    /// Whether a tensor has blocks. `None` for the first part of a split file that has only metadata.
    pub fn is_quantized(&self) -> Option<bool> {
        self.tensors
            .iter()
            .flatten()
            .map(|tensor| matches!(tensor.encoding, Encoding::Blocks(_)))
            .max()
    }

    pub fn list_length(&self, key: &str) -> Option<usize> {
        self.lists.get(key).map(|list| list.count)
    }

    /// The texts under `key`. Empty if there is no list of texts.
    pub fn texts(&self, key: &str) -> Vec<Cow<'_, str>> {
        self.items(key, |cursor, kind| cursor.text().ok().filter(|_| kind == STRING))
    }

    /// The numbers under `key`. Empty if there is no list of numbers.
    pub fn numbers(&self, key: &str) -> Vec<f64> {
        self.items(key, |cursor, kind| {
            cursor.scalar(kind).ok().map(|number| number.as_f64().unwrap_or(0.0))
        })
    }

    fn items<'a, T>(
        &'a self,
        key: &str,
        item: impl Fn(&mut Cursor<'a>, u32) -> Option<T>,
    ) -> Vec<T> {
        let Some(&List { kind, count, start }) = self.lists.get(key) else { return Vec::new() };
        let mut cursor = Cursor { bytes: &self.bytes, at: start };
        (0..count).map_while(|_| item(&mut cursor, kind)).collect()
    }
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], Fault> {
        let taken =
            usize::try_from(count).ok().and_then(|count| self.bytes[self.at..].get(..count));
        taken.inspect(|taken| self.at += taken.len()).ok_or(Fault::Short)
    }

    fn number<T: bytemuck::Pod>(&mut self) -> Result<T, Fault> {
        self.take(size_of::<T>() as u64).map(bytemuck::pod_read_unaligned)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<usize, Fault> {
        match self.number::<u64>()? {
            count if count > most => {
                Err(Fault::Corrupt(format!("{count} {what} are over the limit of {most}")))
            }
            count => Ok(count as usize),
        }
    }

    fn text(&mut self) -> Result<Cow<'a, str>, Fault> {
        let length = self.number()?;
        self.take(length).map(String::from_utf8_lossy)
    }

    /// A key or a tensor's name, safe to show in a message.
    fn name(&mut self) -> Result<String, Fault> {
        let length = self.count("bytes in a name", LONGEST_NAME as u64)?;
        Ok(self.take(length as u64)?.escape_ascii().to_string())
    }

    fn scalar(&mut self, kind: u32) -> Result<Value, Fault> {
        Ok(match kind {
            0 => self.number::<u8>()?.into(),
            1 => self.number::<i8>()?.into(),
            2 => self.number::<u16>()?.into(),
            3 => self.number::<i16>()?.into(),
            4 => self.number::<u32>()?.into(),
            5 => self.number::<i32>()?.into(),
            6 => finite(self.number::<f32>()?.into()),
            7 => (self.number::<u8>()? != 0).into(),
            10 => self.number::<u64>()?.into(),
            11 => self.number::<i64>()?.into(),
            12 => finite(self.number()?),
            _ => return Err(Fault::Corrupt(format!("a value has the unknown type {kind}"))),
        })
    }

    /// Passes over a list. The value holds a short list's numbers, and otherwise only says that it is a list.
    fn list(&mut self) -> Result<(List, Value), Fault> {
        let (kind, count) = (self.number()?, self.count("items in a list", LONGEST_LIST)?);
        let (list, mut items) = (List { kind, count, start: self.at }, Vec::new());
        for _ in 0..count {
            match kind {
                STRING => _ = self.number().and_then(|length| self.take(length))?,
                _ => items.extend(Some(self.scalar(kind)?).filter(|_| count <= SHORT_LIST)),
            }
        }
        Ok((list, items.into()))
    }

    fn header(&mut self, path: &Path) -> Result<Header, Fault> {
        if self.bytes.starts_with(b"version ") {
            return Err(Fault::Unsupported(
                "a Git LFS pointer, not weights: run `git lfs pull`".into(),
            ));
        }
        if self.take(4)? != MAGIC {
            return Err(Fault::Corrupt("not a GGUF file".into()));
        }
        if let version @ (..2 | 4..) = self.number::<u32>()? {
            let problem = format!(
                "GGUF version {version} is not supported: use a little-endian file of version 2 or 3"
            );
            return Err(Fault::Unsupported(problem));
        }
        let (tensor_count, key_count) =
            (self.count("tensors", MOST_TENSORS)?, self.count("keys", MOST_KEYS)?);
        let (mut values, mut lists) = (Map::new(), HashMap::new());
        for _ in 0..key_count {
            let key = self.name()?;
            let value = match self.number()? {
                STRING => self.text()?.into(),
                LIST => {
                    let (list, value) = self.list()?;
                    lists.insert(key.clone(), list);
                    value
                }
                kind => self.scalar(kind)?,
            };
            if values.insert(key.clone(), value).is_some() {
                return Err(Fault::Corrupt(format!("the key {key} comes twice")));
            }
        }
        let mut tensors =
            (0..tensor_count).map(|_| self.tensor()).collect::<Result<Vec<_>, _>>()?;
        let alignment = values.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two());
        let alignment =
            alignment.ok_or(Fault::Corrupt("general.alignment is no power of two".into()))?;
        let data_start = (self.at as u64).next_multiple_of(alignment);
        tensors
            .iter_mut()
            .flatten()
            .for_each(|tensor| tensor.start = tensor.start.saturating_add(data_start));
        Ok(Header { metadata: Config::new(path, values), tensors, lists, bytes: Vec::new() })
    }

    fn tensor(&mut self) -> Result<Result<TensorEntry, String>, Fault> {
        let (name, dimensions) = (self.name()?, self.number::<u32>()?);
        if !(1..=4).contains(&dimensions) {
            return Err(Fault::Corrupt(format!("{name} has {dimensions} dimensions")));
        }
        let shape = (0..dimensions).map(|_| self.count("values in a row", 1 << 24));
        let mut shape = shape.collect::<Result<Vec<_>, _>>()?;
        let (encoding, start) = (Encoding::of(self.number()?), self.number()?);
        Ok(match encoding {
            _ if dimensions > 2 => {
                Err(format!("the tensor {name} is not supported: use a Model without it"))
            }
            Err(kind) => Err(format!(
                "{name} is {kind}, which is not supported: use a file whose tensors are F32, F16, BF16, Q8_0, Q4_0, \
                 Q4_1, Q5_0, Q5_1, Q4_K, Q5_K or Q6_K"
            )),
            Ok(encoding) if shape.contains(&0) || !shape[0].is_multiple_of(encoding.unit()) => {
                return Err(Fault::Corrupt(format!("the rows of {name} are not whole blocks")));
            }
            Ok(encoding) => {
                shape.reverse();
                Ok(TensorEntry { name, shape, encoding, start })
            }
        })
    }
}

/// JSON would make null of a number that is not finite, and null counts as absent.
fn finite(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}
