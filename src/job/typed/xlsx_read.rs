//! Chooses a workbook's sheet, and reads the sheet row by row.

use std::fs::File;
use std::io;
use std::rc::Rc;

use calamine::{DataRef, Reader, Sheet, SheetType, SheetVisible};
use rust_xlsxwriter::utility::row_col_to_cell;

use super::cell::{Cell, NextRecord, Value};
use super::failure::refuse;
use super::kind::{EXCEL_COLUMNS, EXCEL_ROWS};
use super::xlsx_cells;
use super::xlsx_package::{self, Workbook, damaged};

/// Empty cells count too: one stray cell in a far corner would make gigabytes of CSV.
const MOST_CELLS: usize = 200_000_000;

pub struct Worksheet {
    file: File,
    pub name: String,
    extent: Extent,
}

/// The part of a sheet from A1 to the last row and the last column with data.
#[derive(Default)]
struct Extent {
    rows: usize,
    columns: usize,
    /// Libraries such as openpyxl save a formula without its value.
    has_formula_without_value: bool,
}

impl Worksheet {
    pub fn open(file: File, wanted: Option<&str>) -> io::Result<Self> {
        xlsx_package::check(&file)?;
        let mut workbook = xlsx_package::open(&file)?;
        let mut sheets = workbook.sheets_metadata().to_vec();
        sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
        let name = match wanted {
            Some(wanted) => named_sheet(&sheets, wanted)?,
            None => only_sheet(&mut workbook, &sheets)?,
        };
        let extent = measure(&mut workbook, &name)?;
        drop(workbook);
        if extent.rows == 0 {
            return refuse(format!(
                "the sheet {name:?} is empty: choose among {} with --sheet",
                list(&sheets)
            ));
        }
        if extent.rows * extent.columns > MOST_CELLS {
            let corner = row_col_to_cell(extent.rows as u32 - 1, extent.columns as u16 - 1);
            return refuse(format!(
                "the sheet {name:?} reaches from A1 to {corner}, over the limit of {MOST_CELLS} cells: \
                 delete any stray cells far from the table"
            ));
        }
        Ok(Worksheet { file, name, extent })
    }

    pub fn read(
        &self,
        reader: &mut dyn FnMut(&mut NextRecord) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut workbook = xlsx_package::open(&self.file)?;
        let is_1904 = workbook.has_1904_epoch();
        let mut cells = workbook.worksheet_cells_reader(&self.name).map_err(damaged)?;
        let formats: Vec<_> =
            cells.styles().iter().map(|style| style.number_format.clone().map(Rc::new)).collect();

        // A reader gives either a cell's style or a cell's formula, so formulas need a second reader.
        let mut twin = self
            .extent
            .has_formula_without_value
            .then(|| xlsx_package::open(&self.file))
            .transpose()?;
        let formulas = twin.as_mut().map(|twin| twin.worksheet_cells_reader(&self.name));
        let mut formulas = formulas.transpose().map_err(damaged)?;

        let mut next_cell = || -> io::Result<Option<((u32, u32), Cell)>> {
            let Some((cell, style)) = cells.next_cell_with_style_id().map_err(damaged)? else {
                return Ok(None);
            };
            let formula = match &mut formulas {
                Some(formulas) => formulas
                    .next_cell_with_formula()
                    .map_err(damaged)?
                    .and_then(|cell| cell.formula),
                None => None,
            };
            let typed = match (cell.get_value(), formula) {
                (DataRef::Empty, Some(formula)) => Value::Text(format!("={formula}")).into(),
                (data, _) => {
                    xlsx_cells::convert(data, formats.get(style).cloned().flatten(), is_1904)
                }
            };
            Ok(Some((cell.get_position(), typed)))
        };

        let mut ahead = next_cell()?;
        let mut rows = 0..self.extent.rows as u32;
        reader(&mut || {
            let Some(row) = rows.next() else { return Ok(None) };
            let mut record = vec![Cell::default(); self.extent.columns];
            while let Some(((_, column), cell)) = ahead.take_if(|((at, _), _)| *at <= row) {
                if let Some(place) = record.get_mut(column as usize) {
                    *place = cell;
                }
                ahead = next_cell()?;
            }
            Ok(Some(record))
        })
    }
}

fn named_sheet(sheets: &[Sheet], wanted: &str) -> io::Result<String> {
    let exact = sheets.iter().find(|sheet| sheet.name == wanted);
    match exact
        .or_else(|| sheets.iter().find(|sheet| sheet.name.to_lowercase() == wanted.to_lowercase()))
    {
        Some(sheet) => Ok(sheet.name.clone()),
        None => refuse(format!(
            "the workbook has no sheet {wanted:?}: choose among {} with --sheet",
            list(sheets)
        )),
    }
}

/// The one visible sheet that has data.
fn only_sheet(workbook: &mut Workbook, sheets: &[Sheet]) -> io::Result<String> {
    let mut filled = Vec::new();
    for sheet in sheets.iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
        let mut cells = workbook.worksheet_cells_reader(&sheet.name).map_err(damaged)?;
        while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(damaged)? {
            if has_data(&cell.value, cell.formula.is_some()) {
                filled.push(sheet.clone());
                break;
            }
        }
    }
    match &filled[..] {
        [sheet] => Ok(sheet.name.clone()),
        [] => refuse(
            "no visible sheet of the workbook has data: name a hidden sheet with --sheet, or use another file",
        ),
        _ => {
            refuse(format!("several sheets have data: choose among {} with --sheet", list(&filled)))
        }
    }
}

fn measure(workbook: &mut Workbook, name: &str) -> io::Result<Extent> {
    let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
    let (mut extent, mut last_row) = (Extent::default(), 0);
    while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(damaged)? {
        let (row, column) = (cell.pos.0 as usize, cell.pos.1 as usize);
        if row < last_row || row >= EXCEL_ROWS || column >= EXCEL_COLUMNS {
            return Err(damaged(format!(
                "a cell of row {} is out of order or outside the sheet",
                row + 1
            )));
        }
        last_row = row;
        if has_data(&cell.value, cell.formula.is_some()) {
            extent.rows = row + 1;
            extent.columns = extent.columns.max(column + 1);
            extent.has_formula_without_value |= cell.value == DataRef::Empty;
        }
    }
    Ok(extent)
}

fn has_data(value: &DataRef, is_formula: bool) -> bool {
    match value {
        DataRef::Empty => is_formula,
        DataRef::String(text) => !text.is_empty(),
        DataRef::SharedString(text) => !text.is_empty(),
        _ => true,
    }
}

fn list(sheets: &[Sheet]) -> String {
    sheets.iter().map(|sheet| format!("{:?}", sheet.name)).collect::<Vec<_>>().join(", ")
}
