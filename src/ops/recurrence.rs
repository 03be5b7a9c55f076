//! Layers that carry a state from position to position instead of attending: their sizes and small weights.
//!
//! A state cannot be cut back as keys and values can. So a sequence keeps the state of one *settled*
//! position, and a ring with the layer's latest inputs. A pass replays the inputs between the settled
//! position and its own first row, which is how rejected drafts are forgotten.

/// How far beyond its settled position a sequence can be resumed.
pub(crate) const MOST_UNSETTLED: usize = 16;

/// The largest head of a gated delta net.
pub(crate) const LARGEST_DELTA_HEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RecurrentShape {
    /// The positions that the causal convolution covers.
    pub taps: usize,
    pub kind: RecurrentKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RecurrentKind {
    /// A row has `b`, `c` and `x`, each of this width, and the output is `c × convolution(b × x)`.
    ShortConvolution { width: usize },
    /// A row has queries, keys and values, which are convolved. Then come each value head's update
    /// strength, each value head's decay, and the output's gates.
    GatedDelta(DeltaShape),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    /// Each key head serves `value_heads / key_heads` consecutive value heads.
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether the output has its heads in [`tiled`](Self::tiled) order, as a GGUF file's next layer expects.
    pub has_tiled_output: bool,
}

impl DeltaShape {
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_size
    }

    /// The width of the queries, keys and values together.
    pub fn convolved(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// A value head's place if each key head's first value head comes first, then each one's second, and so on.
    pub fn tiled(self, head: usize) -> usize {
        let group = self.value_heads / self.key_heads;
        head % group * self.key_heads + head / group
    }

    pub fn output_head(self, head: usize) -> usize {
        if self.has_tiled_output { self.tiled(head) } else { head }
    }
}

impl RecurrentShape {
    /// The inputs that the ring keeps for each position.
    pub fn channels(self) -> usize {
        match self.kind {
            RecurrentKind::ShortConvolution { width } => width,
            RecurrentKind::GatedDelta(delta) => delta.convolved() + 2 * delta.value_heads,
        }
    }

    /// The widths of an input row and of an output row.
    pub fn widths(self) -> [usize; 2] {
        match self.kind {
            RecurrentKind::ShortConvolution { width } => [3 * width, width],
            RecurrentKind::GatedDelta(delta) => {
                [self.channels() + delta.value_width(), delta.value_width()]
            }
        }
    }

    /// The positions in the ring. Position `p` is in row `p % ring_rows`.
    pub fn ring_rows(self) -> usize {
        MOST_UNSETTLED + self.taps - 1
    }
}

/// A recurrent layer's weights, apart from the linear layers before and after it.
#[derive(Debug)]
pub(crate) struct Recurrence {
    pub shape: RecurrentShape,
    /// `[taps, channels]`, the oldest position first. Channels that are not convolved have a last tap of 1.
    pub taps: Vec<f32>,
    /// One for each channel.
    pub bias: Vec<f32>,
    /// For a gated delta net, a value head's state decays by `exp(rate × softplus(input + rate_bias))`.
    pub rates: Vec<f32>,
    pub rate_biases: Vec<f32>,
    /// The gains of the RMS norm over each head's output.
    pub gains: Vec<f32>,
    pub epsilon: f32,
}
