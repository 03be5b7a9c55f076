//! Launches, the driver that runs them, their sizes, and the layout of attention's inputs.

use candle_core::Tensor;

use crate::error::{InferenceError, Result};
use crate::ops::{BLOCK_SIZE, SlotMapping};

// These and the numbers of `Then` must equal those in `common.cuh`.
pub(super) const THREADS: usize = 256;
pub(super) const FEW_ROWS: usize = 8;
const HELD: usize = 8;
pub(super) const LARGEST_HEAD: usize = 256;
pub(super) const WARPS: usize = THREADS / 32;

/// No position, or no Token.
pub(super) const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    Keep = 0,
    Gelu = 1,
    Gate = 2,
    Add = 3,
    ErfGelu = 4,
    GeluGate = 5,
    ErfGeluGate = 6,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Launch {
    /// A kernel of `kernels.cu` or `exact.cu`, on `blocks` blocks of [`THREADS`] threads.
    Kernel { name: &'static str, blocks: usize, words: Vec<u64> },
    /// `out = x · weightsᵀ` by cuBLAS, with `weights` as `[outputs, inputs]`.
    Product { out: u64, x: u64, weights: u64, rows: usize, inputs: usize, outputs: usize },
}

/// Runs launches in order, on the memory of Candle tensors.
pub(super) trait Driver: Send {
    /// Where a contiguous tensor starts.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// Overwrites the start of `tensor`.
    fn write(&self, tensor: &Tensor, words: &[u32]) -> Result<()>;

    /// The first `count` words of `tensor`, once all launches are done.
    fn read(&self, tensor: &Tensor, count: usize) -> Result<Vec<u32>>;

    /// # Safety
    /// Whatever `launches` read or write must be allocated.
    unsafe fn run(&self, launches: &[Launch]) -> Result<()>;

    /// The bytes that the device has free.
    fn free_memory(&self) -> Option<u64>;

    /// Records `launches` without running them.
    fn capture(&self, launches: &[Launch]) -> Result<Box<dyn Graph>>;
}

pub(super) trait Graph: Send {
    /// # Safety
    /// As for [`Driver::run`].
    unsafe fn replay(&self) -> Result<()>;
}

/// A kernel's parameter.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Plain(u64),
    /// The address of this index in the pass's input buffer, which is not known until the pass runs.
    Input(usize),
}

impl Word {
    /// This address, advanced by `words` 32-bit words.
    pub fn after(self, words: usize) -> Self {
        match self {
            Self::Plain(address) => Self::Plain(address + (words * size_of::<u32>()) as u64),
            Self::Input(index) => Self::Input(index + words),
        }
    }
}

impl From<usize> for Word {
    fn from(number: usize) -> Self {
        Self::Plain(number as u64)
    }
}

impl From<u64> for Word {
    fn from(address: u64) -> Self {
        Self::Plain(address)
    }
}

impl From<f32> for Word {
    fn from(number: f32) -> Self {
        Self::Plain(f64::from(number).to_bits())
    }
}

/// Builds a launch's parameter list.
macro_rules! words {
    ($($word:expr),* $(,)?) => { &[$($crate::ops::cuda::launch::Word::from($word)),*] };
}
pub(super) use words;

/// Kernels do no bounds checks, so the host checks every index before the launch.
pub(super) fn require(holds: bool, what: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| InferenceError::GenerationError(format!("{what} is out of range")))
}

/// `rows`, padded up to its bucket. Passes in one bucket have the same launches, and so share a graph.
pub(super) fn bucket(rows: usize) -> usize {
    if rows <= 16 { rows.next_power_of_two() } else { rows.next_multiple_of(16) }
}

/// How many warps of `few_rows` share an output. `None` if the product goes to cuBLAS instead.
pub(super) fn split(rows: usize, inputs: usize) -> Option<usize> {
    let warps = inputs.div_ceil(32 * HELD * 4).next_power_of_two();
    (rows <= FEW_ROWS && inputs.is_multiple_of(4) && warps <= WARPS).then_some(warps)
}

/// The kernel's `RowMapping` for each row, padded to the bucket, and the block tables that they index.
pub(super) fn row_mappings(sequences: &[SlotMapping]) -> (Vec<[u32; 3]>, Vec<u32>) {
    let (mut rows, mut tables) = (Vec::new(), Vec::new());
    for SlotMapping { positions, blocks, .. } in sequences {
        let row = |position| [position, positions.start, tables.len()].map(|n| n as u32);
        rows.extend(positions.clone().map(row));
        tables.extend_from_slice(&blocks[..positions.end.div_ceil(BLOCK_SIZE)]);
    }
    rows.resize(bucket(rows.len()), [NONE, 0, 0]);
    (rows, tables)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = include_str!("common.cuh");

    #[test]
    fn buckets_are_few_and_waste_little() {
        assert_eq!(
            [1, 2, 3, 8, 9, 16, 17, 128, 129].map(bucket),
            [1, 2, 4, 8, 16, 16, 32, 128, 144]
        );
    }

    #[test]
    fn a_thread_holds_its_whole_share_of_the_weights() {
        let splits = [4, 1024, 1028, 3072, 8192, 8196, 37].map(|inputs| split(FEW_ROWS, inputs));
        assert_eq!(splits, [Some(1), Some(1), Some(2), Some(4), Some(8), None, None]);
        assert_eq!(split(FEW_ROWS + 1, 4), None);
    }

    #[test]
    fn each_row_knows_its_position_and_its_table() {
        let sequences = [SlotMapping::new(15..17, vec![7, 3, 9]), SlotMapping::new(0..1, vec![5])];
        let expected = vec![[15, 15, 0], [16, 15, 0], [0, 0, 2], [NONE, 0, 0]];
        assert_eq!(row_mappings(&sequences), (expected, vec![7, 3, 5]));
    }

    #[test]
    fn the_kernels_have_the_same_constants() {
        let constants = [
            ("THREADS", THREADS),
            ("FEW_ROWS", FEW_ROWS),
            ("HELD", HELD),
            ("LARGEST_HEAD", LARGEST_HEAD),
            ("BLOCK_SIZE", BLOCK_SIZE),
        ];
        for (name, value) in constants {
            assert!(SOURCE.contains(&format!("constexpr int {name} = {value};")), "{name}");
        }
        let [keep, gelu, gate, add] =
            [Then::Keep, Then::Gelu, Then::Gate, Then::Add].map(|then| then as u8);
        assert!(
            SOURCE.contains(&format!("KEEP = {keep}, GELU = {gelu}, GATE = {gate}, ADD = {add}"))
        );
    }

    #[test]
    fn no_load_can_be_moved_above_a_wait() {
        let folder = std::path::Path::new(file!()).with_file_name("");
        for file in [&folder, &folder.join("exact")]
            .into_iter()
            .flat_map(|folder| folder.read_dir().unwrap())
        {
            let path = file.unwrap().path();
            if path.extension().is_some_and(|kind| kind == "cu" || kind == "cuh") {
                let source = std::fs::read_to_string(&path).unwrap();
                assert!(!source.contains("__restrict") && !source.contains("__ldg"), "{path:?}");
            }
        }
    }
}
