//! `[[ipfs]]`: which column names documents, and how they become rows. They arrive late, so they are no feed.

use std::collections::BTreeMap;

use nuthatch_model::{DocumentType, Type};
use serde::Deserialize;
use toml::Spanned;

use super::{Builder, Input};
use crate::Result;

/// The rows of documents have the log indexes from 626,000 to 749,999.
const MAX_ROWS: u32 = 124_000;

/// The columns of a table of elements that come between the implicit and the declared ones.
const OWN_COLUMNS: [&str; 4] = ["cid", "document_log_index", "source_log_index", "element"];

#[derive(Deserialize)]
pub(super) struct Section {
    name: Spanned<String>,
    on: Spanned<String>,
    cid_column: Spanned<String>,
    cid_json_path: Option<String>,
    #[serde(default)]
    json_match: BTreeMap<String, String>,
    rows: Option<RowsSection>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RowsSection {
    table: Spanned<String>,
    max_rows: Spanned<u32>,
    keep_content: Option<bool>,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Column {
    name: Spanned<String>,
    #[serde(rename = "type")]
    ty: DocumentType,
}

/// The documents that one column names.
#[derive(Clone, Debug)]
pub struct Documents {
    /// The name of their table.
    pub name: String,
    pub source: Input,
    /// The position among the source's fields of one that is text, JSON, bytes or 32 bytes.
    pub cid_field: usize,
    /// The field holds a JSON object, or an array of them, and this key has the CID.
    pub cid_json_path: Option<String>,
    /// Only the objects that have these values count.
    pub json_match: BTreeMap<String, String>,
    pub rows: Option<DocumentRows>,
}

/// A table with a row for each element of a document that is a JSON array.
#[derive(Clone, Debug)]
pub struct DocumentRows {
    pub table: String,
    pub max_rows: u32,
    pub keep_content: bool,
    pub columns: Vec<DocumentColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DocumentColumn {
    /// Its key in an element, in the case that it was written in.
    pub key: String,
    /// Its name in SQL.
    pub name: String,
    pub ty: DocumentType,
}

impl Builder<'_> {
    pub(super) fn documents(&mut self, section: &Section) -> Result<Documents> {
        let manifest = self.manifest;
        let (name, source) = (self.reserve(&section.name)?, self.table(&section.on)?);
        let (cid_field, _) = self.field(&source, &section.cid_column)?;
        let fits = match source.feed.layout.fields[cid_field].ty {
            Type::Text | Type::Bytes => true,
            Type::Json => section.cid_json_path.is_some(),
            Type::Fixed(32) => section.cid_json_path.is_none(),
            _ => false,
        };
        // A table of children has a block's hash, and no log to put a document beside.
        if !fits || source.feed.layout.field("log_index").is_none() {
            let remedy = "Name a string, bytes or bytes32 column. With cid_json_path, name one that holds JSON.";
            return Err(manifest.error(&section.cid_column, "cannot hold a CID", remedy));
        }
        if section.cid_json_path.is_none() && !section.json_match.is_empty() {
            let remedy = "Say with cid_json_path which key holds the CID.";
            return Err(manifest.error(&section.name, "has json_match without cid_json_path", remedy));
        }
        Ok(Documents {
            name,
            source,
            cid_field,
            cid_json_path: section.cid_json_path.clone(),
            json_match: section.json_match.clone(),
            rows: section.rows.as_ref().map(|rows| self.document_rows(rows)).transpose()?,
        })
    }

    fn document_rows(&mut self, section: &RowsSection) -> Result<DocumentRows> {
        let max_rows = *section.max_rows.get_ref();
        if !(1..=MAX_ROWS).contains(&max_rows) {
            return Err(self.manifest.error(&section.max_rows, "cannot be max_rows", format!("Use 1 to {MAX_ROWS}.")));
        }
        let declared: Vec<_> = section.columns.iter().map(|column| &column.name).collect();
        let columns = section.columns.iter().zip(self.columns(&section.table, &declared, &OWN_COLUMNS)?);
        let columns =
            columns.map(|(column, name)| DocumentColumn { key: column.name.get_ref().clone(), name, ty: column.ty });
        Ok(DocumentRows {
            table: self.reserve(&section.table)?,
            max_rows,
            keep_content: section.keep_content.unwrap_or(true),
            columns: columns.collect(),
        })
    }
}
