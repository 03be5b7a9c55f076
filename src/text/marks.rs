//! The private-use characters around a control Token's name in a message. `control.rs` puts them there.

pub(super) const OPEN: char = '\u{f0000}';
pub(super) const CLOSE: char = '\u{f0001}';

pub(crate) fn is_mark(c: char) -> bool {
    c == OPEN || c == CLOSE
}

/// A template's output for a marked conversation.
pub(crate) struct MarkedText(pub(crate) String);

/// A stretch of a [`MarkedText`].
pub(crate) enum Piece<'a> {
    /// Text in which any control Token is the template's own.
    Template(&'a str),
    /// A control Token's name from a message.
    Quoted(&'a str),
}

impl MarkedText {
    pub fn text(&self) -> String {
        self.0.replace(is_mark, "")
    }

    pub fn has_marks(&self) -> bool {
        self.0.contains(is_mark)
    }

    /// A template may have cut a name from one of its marks. The remaining mark then only separates two pieces.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut is_open = false;
        self.0.split_inclusive(is_mark).map(move |piece| {
            let is_quoted =
                std::mem::replace(&mut is_open, piece.ends_with(OPEN)) && piece.ends_with(CLOSE);
            let text = piece.trim_end_matches(is_mark);
            if is_quoted { Piece::Quoted(text) } else { Piece::Template(text) }
        })
    }
}
