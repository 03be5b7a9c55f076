//! Recognises a table or a JSON array in a file whose name and flags suggest one Prompt a line.

use super::cells::is_same;
use super::header::SEPARATORS;

/// Lines examined: enough to find a table below a title.
const SAMPLE_LINES: usize = 60;

#[derive(Default)]
pub struct TableSigns {
    lines: usize,
    /// How many of each separator the previous line has.
    previous: [usize; SEPARATORS.len()],
    /// Lines that have at least as many of some separator as the previous line.
    aligned: usize,
}

impl TableSigns {
    /// Takes the next line that is not blank. Returns whether the file now looks like a table or array.
    pub fn add(&mut self, line: &str) -> bool {
        self.lines += 1;
        if self.lines > SAMPLE_LINES {
            return false;
        }
        let counts = SEPARATORS.map(|separator| count_separators(separator, line));
        let mut pairs = std::mem::replace(&mut self.previous, counts).into_iter().zip(counts);
        self.aligned += usize::from(pairs.any(|(before, now)| before > 0 && now >= before));

        let mut names = line.split(SEPARATORS.map(char::from));
        let is_header = (self.lines == 1 || counts.iter().any(|&count| count > 0))
            && names.any(|name| is_same(name.trim_matches('"'), "prompt"));
        let opens_array =
            self.lines == 1 && (line.trim() == "[" || line.trim_start().starts_with("[\""));
        is_header || opens_array || 2 * self.aligned >= self.lines
    }
}

/// Ignores the punctuation of prose: a separator before a space, an indent, and the comma in 1,000.
fn count_separators(separator: u8, line: &str) -> usize {
    let bytes = line.trim().as_bytes();
    let separates = |&at: &usize| {
        let digits_after = bytes[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let groups_thousands =
            separator == b',' && at > 0 && bytes[at - 1].is_ascii_digit() && digits_after == 3;
        bytes.get(at + 1).is_some_and(|&next| next != b' ' || separator == b'\t')
            && !groups_thousands
    };
    (0..bytes.len()).filter(|&at| bytes[at] == separator).filter(separates).count()
}
