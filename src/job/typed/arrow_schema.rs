//! Adds columns to the Arrow schema in a Parquet file's metadata.
//!
//! Only this schema has the names of time zones, and says which columns are durations or categories.
//! Readers ignore or refuse a schema that lacks any of the file's columns.
//!
//! The schema is a FlatBuffer, in which links point forwards. So the new schema is a short head in
//! front of the old bytes, with links to the old columns. Arrow's `Schema.fbs` defines the slots.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::rows::{Column, Holds};

/// Precedes the length of an Arrow message.
const MARKER: [u8; 4] = [0xff; 4];
const VERSION_5: u32 = 4;
const SCHEMA_MESSAGE: u32 = 1;
const FLOAT_TYPE: u32 = 3;
const TEXT_TYPE: u32 = 5;
const DOUBLE_PRECISION: u32 = 2;
/// A slot that `Head::link` fills later.
const LINK: Option<u32> = Some(0);

/// Takes and gives base64. Gives `None` unless the old schema is readable and has `inputs` columns.
pub fn extend(encoded: &str, inputs: usize, added: &[Column]) -> Option<String> {
    let message = BASE64_STANDARD.decode(encoded).ok()?;
    let old = message.strip_prefix(&MARKER)?.get(4..)?;
    let old_schema = follow_slot(old, follow(old, 0)?, 2)?;
    let old_fields = follow_slot(old, old_schema, 1)?;
    if word(old, old_fields)? as usize != inputs {
        return None;
    }
    let old_notes = follow_slot(old, old_schema, 2);

    let mut head = Head(vec![0; 4]);
    // The slots are the version, the kind of message and the schema.
    let message = head.table(0, &[Some(VERSION_5), Some(SCHEMA_MESSAGE), LINK]);
    // The slots are the byte order, the columns and the notes of libraries such as pandas.
    let schema = head.table(message[2], &[None, LINK, old_notes.and(LINK)]);
    let fields = head.vector(schema[1], inputs + added.len());
    for (column, &link) in added.iter().zip(&fields[inputs..]) {
        let (of, details) = match column.holds {
            Holds::Number => (FLOAT_TYPE, &[Some(DOUBLE_PRECISION)][..]),
            Holds::Input | Holds::Text => (TEXT_TYPE, &[][..]),
        };
        // The slots are the name, nullability, the type, the type's details, a dictionary and children.
        let field = head.table(link, &[LINK, Some(1), Some(of), LINK, None, LINK]);
        head.text(field[0], &column.name);
        head.table(field[3], details);
        head.vector(field[5], 0);
    }
    head.align(8);
    if let Some(old_notes) = old_notes {
        head.link(schema[2], head.0.len() + old_notes);
    }
    for (at, &link) in fields[..inputs].iter().enumerate() {
        head.link(link, head.0.len() + follow(old, old_fields + 4 + 4 * at)?);
    }

    let length = u32::try_from(head.0.len() + old.len()).ok()?;
    Some(BASE64_STANDARD.encode([&MARKER, &length.to_le_bytes(), &head.0[..], old].concat()))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn follow(bytes: &[u8], link: usize) -> Option<usize> {
    Some(link + word(bytes, link)? as usize)
}

/// A table starts with the distance back to its index, which has two sizes and each slot's offset.
fn follow_slot(bytes: &[u8], table: usize, slot: usize) -> Option<usize> {
    let index = table.checked_add_signed(-(word(bytes, table)? as i32 as isize))?;
    let entry =
        |at: usize| Some(usize::from(u16::from_le_bytes(*bytes.get(index + at..)?.first_chunk()?)));
    let at = 4 + 2 * slot;
    let offset = entry(at).filter(|&offset| offset != 0 && Some(at) < entry(0))?;
    follow(bytes, table + offset)
}

/// The new bytes. Each method appends an object, and points the link at `from` to the object.
struct Head(Vec<u8>);

impl Head {
    /// Returns the position of each slot. Every slot takes 4 bytes.
    fn table(&mut self, from: usize, slots: &[Option<u32>]) -> Vec<usize> {
        let index = self.0.len();
        let offsets = slots.iter().enumerate().map(|(at, slot)| slot.map_or(0, |_| 4 + 4 * at));
        for entry in [4 + 2 * slots.len(), 4 + 4 * slots.len()].into_iter().chain(offsets) {
            self.0.extend((entry as u16).to_le_bytes());
        }
        self.align(4);
        self.start(from, self.0.len() - index);
        slots.iter().map(|slot| self.push(slot.unwrap_or(0))).collect()
    }

    /// Returns the position of each item's link.
    fn vector(&mut self, from: usize, count: usize) -> Vec<usize> {
        self.start(from, count);
        (0..count).map(|_| self.push(0)).collect()
    }

    fn text(&mut self, from: usize, text: &str) {
        self.start(from, text.len());
        self.0.extend(text.bytes().chain([0]));
        self.align(4);
    }

    fn start(&mut self, from: usize, first_word: usize) {
        let object = self.push(first_word as u32);
        self.link(from, object);
    }

    fn push(&mut self, word: u32) -> usize {
        self.0.extend(word.to_le_bytes());
        self.0.len() - 4
    }

    fn link(&mut self, from: usize, to: usize) {
        self.0[from..from + 4].copy_from_slice(&((to - from) as u32).to_le_bytes());
    }

    fn align(&mut self, to: usize) {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
    }
}
