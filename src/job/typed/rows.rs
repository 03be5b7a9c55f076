//! The output's columns and rows, and how a row regains its input cells' types.

use std::io;

use super::cell::{Cell, Value};
use super::failure;
use super::source::Source;

/// What an output column holds.
#[derive(Clone, Copy)]
pub enum Holds {
    /// The cells of the source's column at the same position.
    Input,
    Text,
    Number,
}

pub struct Column {
    pub name: String,
    pub holds: Holds,
}

/// One row of the output.
pub struct Record {
    /// The row's record in `Source::write_csv`, from 1. The numbers ascend, with gaps.
    pub record: usize,
    /// A text for each column.
    pub cells: Vec<String>,
}

/// Pushes each row of the output to a callback, in order. May be called more than once.
pub type Records<'a> = dyn FnMut(&mut dyn FnMut(Record) -> io::Result<()>) -> io::Result<()> + 'a;

/// Gives `take` each row of the output, with the source's own cells in the `Input` columns.
pub fn each_row(
    columns: &[Column],
    source: Option<&Source>,
    records: &mut Records,
    take: &mut dyn FnMut(Vec<Cell>) -> io::Result<()>,
) -> io::Result<()> {
    let Some(source) = source else {
        return records(&mut |record| take(typed_row(columns, Vec::new(), record.cells)));
    };
    source.read(&mut |next| {
        let mut position = 0;
        records(&mut |record| {
            let mut inputs = None;
            while position < record.record {
                inputs = next()?;
                position += 1;
            }
            let inputs = inputs.ok_or_else(|| failure::missing_record(record.record))?;
            take(typed_row(columns, inputs, record.cells))
        })
    })
}

pub fn typed_row(columns: &[Column], inputs: Vec<Cell>, texts: Vec<String>) -> Vec<Cell> {
    let (mut inputs, mut texts) = (inputs.into_iter(), texts.into_iter());
    let cell =
        |column: &Column| match (column.holds, inputs.next(), texts.next().unwrap_or_default()) {
            (Holds::Input, Some(cell), _) => cell,
            (_, _, text) if text.is_empty() => Cell::default(),
            (Holds::Number, _, text) => text.parse().map_or(Value::Text(text), Value::Float).into(),
            (_, _, text) => Value::Text(text).into(),
        };
    columns.iter().map(cell).collect()
}
