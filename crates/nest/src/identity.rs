//! The identities of document tables, effectful handlers and webhooks, and the text that identities hash
//! for column types.
//!
//! Databases store these hashes, and a changed one discards rows or posts them again. So every name in the
//! text is a literal, which no rename of a Rust type or field can reach. `tests/identities.rs` pins them.

use nuthatch_model::{Block, Column, DocumentType, Field, Identity, Layout, Origin, Type};

use crate::{Annotator, Capabilities, DocumentColumn, DocumentRows, Documents, Webhook};

impl Documents {
    /// Covers all that decides which documents are fetched and which rows they give.
    pub fn identity(&self) -> [u8; 32] {
        let Self { name: _, source, cid_field, cid_json_path, json_match, rows } = self;
        let path = encode_option(cid_json_path.as_deref(), encode_string);
        let matches =
            join_encoded(json_match, |(key, value)| format!("{}: {}", encode_string(key), encode_string(value)));
        let rows = encode_option(rows.as_ref(), encode_document_rows);
        Identity::new("ipfs").bytes(source.feed.id.0).bytes(format!("{cid_field} {path} {{{matches}}} {rows}")).finish()
    }
}

impl Annotator {
    /// Covers all that decides its rows and its state.
    pub fn identity(&self) -> [u8; 32] {
        let Self { name: _, component, inputs, layout, capabilities } = self;
        let mut identity = Identity::new("handler");
        identity.bytes(&component.bytes).bytes(format!(
            "{} {}",
            encode_layout(layout),
            encode_capabilities(capabilities)
        ));
        for input in inputs {
            identity.bytes(input.feed.id.0);
        }
        identity.finish()
    }
}

impl Webhook {
    /// Leaves out the URL, the secret and `where`, since changing those must not lose the unsent rows.
    pub fn identity(&self) -> [u8; 32] {
        Identity::new("webhook")
            .bytes(&self.source.table)
            .number(self.since.after_block().unwrap_or(Block::MIN))
            .finish()
    }
}

/// The types of a pure handler's columns, as a JSON array.
pub(crate) fn encode_output_types(output: &[Field]) -> String {
    let encode = |field: &Field| match field.ty {
        Type::Fixed(width) => format!(r#"{{"fixed":{width}}}"#),
        other => encode_string(&encode_type(other).to_ascii_lowercase()),
    };
    format!("[{}]", output.iter().map(encode).collect::<Vec<_>>().join(","))
}

fn encode_document_rows(DocumentRows { table, max_rows, keep_content, columns }: &DocumentRows) -> String {
    let (table, columns) = (encode_string(table), join_encoded(columns, encode_document_column));
    format!(
        "DocumentRows {{ table: {table}, max_rows: {max_rows}, keep_content: {keep_content}, columns: [{columns}] }}"
    )
}

fn encode_document_column(DocumentColumn { key, name, ty }: &DocumentColumn) -> String {
    let ty = match ty {
        DocumentType::String => "String",
        DocumentType::Number => "Number",
        DocumentType::U64 => "U64",
        DocumentType::I64 => "I64",
        DocumentType::Bool => "Bool",
        DocumentType::Address => "Address",
    };
    format!("DocumentColumn {{ key: {}, name: {}, ty: {ty} }}", encode_string(key), encode_string(name))
}

fn encode_capabilities(Capabilities { http, key_value, folder }: &Capabilities) -> String {
    let (hosts, directory) =
        (join_encoded(http, |host| encode_string(host)), encode_option(folder.as_deref(), encode_string));
    format!("Capabilities {{ http: [{hosts}], key_value: {key_value}, folder: {directory} }}")
}

fn encode_layout(Layout { fields, columns }: &Layout) -> String {
    format!(
        "Layout {{ fields: [{}], columns: [{}] }}",
        join_encoded(fields, encode_field),
        join_encoded(columns, encode_column)
    )
}

fn encode_field(Field { name, ty, nullable, array }: &Field) -> String {
    format!("Field {{ name: {}, ty: {}, nullable: {nullable}, array: {array} }}", encode_string(name), encode_type(*ty))
}

fn encode_column(Column { name, ty, origin }: &Column) -> String {
    let origin = match origin {
        Origin::Field(field) => format!("Field({field})"),
        Origin::Time { seconds } => format!("Time {{ seconds: {seconds} }}"),
        Origin::Seq { log_index } => format!("Seq {{ log_index: {log_index} }}"),
    };
    format!("Column {{ name: {}, ty: {}, origin: {origin} }}", encode_string(name), encode_type(*ty))
}

fn encode_type(ty: Type) -> String {
    let name = match ty {
        Type::Bool => "Bool",
        Type::Integer => "Integer",
        Type::Bigint => "Bigint",
        Type::Numeric => "Numeric",
        Type::Fixed(width) => return format!("Fixed({width})"),
        Type::Bytes => "Bytes",
        Type::Text => "Text",
        Type::Json => "Json",
        Type::Time => "Time",
    };
    name.to_owned()
}

/// A Rust string literal. The pinned values include each kind of escape, in case a compiler changes one.
fn encode_string(text: &str) -> String {
    format!("{text:?}")
}

fn encode_option<T>(value: Option<T>, encode: impl Fn(T) -> String) -> String {
    value.map_or_else(|| "None".to_owned(), |value| format!("Some({})", encode(value)))
}

fn join_encoded<T>(items: impl IntoIterator<Item = T>, encode: impl Fn(T) -> String) -> String {
    items.into_iter().map(encode).collect::<Vec<_>>().join(", ")
}
