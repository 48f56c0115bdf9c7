//! `[ipfs.rows]`: a JSON document as rows of declared columns. One misfit drops the whole document.

use nuthatch_model::DocumentType;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Failure, fields};

/// Missing strings take no room in a document, so its size does not bound its rows'.
const MAX_CELLS: usize = 2_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Column {
    /// The key in each element, in its exact case.
    pub name: String,
    #[serde(rename = "type")]
    pub ty: DocumentType,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cell {
    /// A `string` that Postgres can hold, or a `number` as it is written. It is empty if missing.
    Text(String),
    U64(u64),
    I64(i64),
    Bool(bool),
    Address([u8; 20]),
}

/// One row for each element of an array, or for a lone object.
pub fn project(document: &[u8], columns: &[Column], max_rows: usize) -> Result<Vec<Vec<Cell>>, Failure> {
    let keys: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
    let most = max_rows.min(MAX_CELLS / columns.len().max(1));
    let mut rows = Vec::new();
    for (i, element) in fields::elements(document, most).map_err(Failure::Unusable)?.into_iter().enumerate() {
        let values =
            fields::pick(element, &keys).ok_or_else(|| Failure::unusable(format!("element {i} is not an object")))?;
        let cells = columns.iter().zip(values).map(|(column, value)| {
            let problem = if value.is_some() { "does not fit its type" } else { "is missing" };
            cell(column.ty, value)
                .ok_or_else(|| Failure::unusable(format!("{:?} of element {i} {problem}", column.name)))
        });
        rows.push(cells.collect::<Result<Vec<_>, _>>()?);
    }
    Ok(rows)
}

/// A number may be quoted, as large ones usually are.
fn cell(ty: DocumentType, value: Option<&RawValue>) -> Option<Cell> {
    let Some(value) = value else {
        return matches!(ty, DocumentType::String | DocumentType::Number).then(|| Cell::Text(String::new()));
    };
    Some(match ty {
        DocumentType::String => {
            Cell::Text(nuthatch_model::text::from_bytes(fields::string(value)?.as_bytes()).into_owned())
        }
        DocumentType::Number => {
            let text = fields::unquoted(value).into_owned();
            is_number(&text).then_some(Cell::Text(text))?
        }
        DocumentType::U64 => Cell::U64(fields::unquoted(value).parse().ok()?),
        DocumentType::I64 => Cell::I64(fields::unquoted(value).parse().ok()?),
        DocumentType::Bool => Cell::Bool(value.get().parse().ok()?),
        DocumentType::Address => {
            let text = fields::string(value).filter(|text| text.starts_with("0x"))?;
            Cell::Address(const_hex::decode_to_array(text).ok()?)
        }
    })
}

fn is_number(text: &str) -> bool {
    text.starts_with(|c: char| c == '-' || c.is_ascii_digit())
        && serde_json::from_str::<&RawValue>(text).is_ok_and(|number| number.get() == text)
}
