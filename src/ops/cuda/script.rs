//! Recorded launches, which later passes of the same shape reuse.

use super::launch::{Launch, Word};

/// Launches, before the address of the pass's inputs is known.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Noted {
    launches: Vec<Launch>,
    /// `(launch, parameter)` indices of the parameters that are offsets into the input buffer.
    offsets: Vec<(usize, usize)>,
}

impl Noted {
    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    pub fn kernel(&mut self, name: &'static str, blocks: usize, words: &[Word]) {
        let word = |(at, word): (usize, &Word)| match *word {
            Word::Plain(word) => word,
            Word::Input(index) => {
                self.offsets.push((self.launches.len(), at));
                (index * size_of::<u32>()) as u64
            }
        };
        let words = words.iter().enumerate().map(word).collect();
        self.launches.push(Launch::Kernel { name, blocks, words });
    }

    pub fn product(
        &mut self,
        [out, x, weights]: [u64; 3],
        rows: usize,
        [inputs, outputs]: [usize; 2],
    ) {
        self.launches.push(Launch::Product { out, x, weights, rows, inputs, outputs });
    }

    pub fn resolve(&self, inputs: u64) -> Vec<Launch> {
        let mut launches = self.launches.clone();
        for &(launch, at) in &self.offsets {
            if let Launch::Kernel { words, .. } = &mut launches[launch] {
                words[at] += inputs;
            }
        }
        launches
    }
}

/// All of the decoder's launches in one pass, without the head's.
pub(super) struct Script {
    /// A unique id.
    pub number: usize,
    pub noted: Noted,
    /// Each slot's LRU time at the end of the script.
    pub last_used: Vec<usize>,
    /// The slot and the width of the final hidden states.
    pub hidden: (usize, usize),
}
