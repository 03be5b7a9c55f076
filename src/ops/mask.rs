//! Which Tokens may come next.

/// A bit for each Token. At least one is set.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TokenMask {
    words: Vec<u32>,
    /// The only allowed Token, if exactly one is.
    pub only: Option<u32>,
}

impl TokenMask {
    /// Token 0 is the lowest bit of `words`. `None` if no id below `vocabulary` is allowed.
    pub fn new(words: &[u32], vocabulary: usize) -> Option<Self> {
        let mut words = words[..vocabulary.div_ceil(32)].to_vec();
        *words.last_mut()? &= u32::MAX >> (vocabulary.wrapping_neg() % 32);
        let at = words.iter().position(|&word| word != 0)?;
        let is_alone = words.iter().map(|word| word.count_ones()).sum::<u32>() == 1;
        Some(Self { only: is_alone.then(|| 32 * at as u32 + words[at].trailing_zeros()), words })
    }

    /// Also allows `tokens`, which must be within the vocabulary.
    pub fn with(mut self, tokens: &[u32]) -> Self {
        for &token in tokens {
            self.only = self.only.filter(|&only| only == token);
            self.words[token as usize / 32] |= 1 << (token % 32);
        }
        self
    }

    #[inline(always)]
    pub fn allows(&self, token: u32) -> bool {
        self.words[token as usize / 32] >> (token % 32) & 1 == 1
    }

    /// Sets the logits of disallowed Tokens to the lowest finite value.
    pub fn apply(&self, logits: &mut [f32]) {
        for (logits, word) in logits.chunks_mut(32).zip(&self.words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & 1 << bit != 0 { *logit } else { f32::MIN };
            }
        }
    }
}

#[cfg(test)]
impl TokenMask {
    pub fn of(vocabulary: usize, allows: impl Fn(u32) -> bool) -> Self {
        let word = |first: u32| (0..32).map(|bit| u32::from(allows(first + bit)) << bit).sum();
        Self::new(&Vec::from_iter((0..vocabulary as u32).step_by(32).map(word)), vocabulary)
            .unwrap()
    }
}
