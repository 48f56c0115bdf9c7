//! The one column model. A layout says which fields a table stores, in Arrow and Parquet, and which
//! columns Postgres shows over them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{DataType, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    Bool,
    Integer,
    Bigint,
    /// An integer of up to 256 bits, held in two arrays: see [`crate::wide`].
    Numeric,
    /// Bytes of one length, shown as hex text.
    Fixed(u8),
    /// Bytes of any length, shown as hex text.
    Bytes,
    Text,
    Json,
    /// Only ever computed, from a field of Unix seconds.
    Time,
}

impl Type {
    pub fn sql(self) -> &'static str {
        match self {
            Self::Bool => "boolean",
            Self::Integer => "integer",
            Self::Bigint => "bigint",
            Self::Numeric => "numeric",
            Self::Fixed(_) | Self::Bytes | Self::Text => "text",
            Self::Json => "jsonb",
            Self::Time => "timestamp with time zone",
        }
    }

    pub fn is_hex(self) -> bool {
        matches!(self, Self::Fixed(_) | Self::Bytes)
    }

    fn arrow(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Integer => DataType::Int32,
            Self::Bigint | Self::Time => DataType::Int64,
            Self::Numeric => DataType::Decimal128(38, 0),
            Self::Fixed(width) => DataType::FixedSizeBinary(width.into()),
            Self::Bytes => DataType::Binary,
            Self::Text | Self::Json => DataType::Utf8,
        }
    }
}

/// Where a table's block timestamps come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timestamps {
    /// From the log, or else from its block's header.
    Always,
    /// From the log, or else NULL.
    Lazy,
    /// The table has none.
    Never,
}

/// A stored value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub ty: Type,
    pub nullable: bool,
    /// The position of its first Arrow array, which is also its Parquet column.
    pub array: usize,
}

impl Field {
    pub fn arrays(&self) -> std::ops::Range<usize> {
        self.array..self.array + 1 + usize::from(self.ty == Type::Numeric)
    }
}

/// How a column follows from fields, which are given by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Field(usize),
    Time { seconds: usize },
    Seq { log_index: usize },
}

/// A value that SQL sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub ty: Type,
    pub origin: Origin,
}

/// Every layout begins with the block's number and hash, and its rows are in block order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub fields: Vec<Field>,
    pub columns: Vec<Column>,
}

impl Layout {
    pub const BLOCK: usize = 0;
    pub const BLOCK_HASH: usize = 1;

    /// The implicit columns of an event table. Parameters are added with [`Layout::push`].
    pub fn event(timestamps: Timestamps) -> Self {
        let mut layout = Self::default();
        let block = layout.store("block_number", Type::Bigint);
        let block_hash = layout.store("block_hash", Type::Fixed(32));
        let seconds = layout.store_timestamp("block_timestamp", timestamps);
        let tx_index = layout.store("tx_index", Type::Integer);
        let log_index = layout.store("log_index", Type::Integer);
        layout.show(block);
        if let Some(seconds) = seconds {
            layout.show(seconds);
        }
        layout.compute("_seq", Type::Bigint, Origin::Seq { log_index });
        if let Some(seconds) = seconds {
            layout.compute("block_time", Type::Time, Origin::Time { seconds });
        }
        for field in [tx_index, log_index, block_hash] {
            layout.show(field);
        }
        layout.push("tx_hash", Type::Fixed(32));
        layout.push("address", Type::Fixed(20));
        layout
    }

    /// The implicit columns of a table whose rows are no logs, and so may lack a transaction or a contract.
    pub fn synthetic(timestamps: Timestamps) -> Self {
        let mut layout = Self::event(timestamps);
        for field in &mut layout.fields {
            field.nullable |= ["tx_index", "tx_hash", "address"].contains(&field.name.as_str());
        }
        layout
    }

    /// Logs that matched an event's topic and would not decode.
    pub fn undecoded() -> Self {
        let mut layout = Self::event(Timestamps::Never);
        layout.push("topics", Type::Json);
        layout.push("data", Type::Bytes);
        layout.push("reason", Type::Text);
        layout
    }

    /// The children of a template, each from its earliest announcement.
    pub fn children(timestamps: Timestamps) -> Self {
        let mut layout = Self::default();
        let block = layout.store("discovered_block", Type::Bigint);
        layout.store("discovered_block_hash", Type::Fixed(32));
        layout.push("address", Type::Fixed(20));
        layout.show(block);
        layout.push("discovered_log_index", Type::Integer);
        if let Some(seconds) = layout.store_timestamp("discovered_timestamp", timestamps) {
            layout.show(seconds);
        }
        layout.push("parent_address", Type::Fixed(20));
        layout
    }

    /// Adds a field and a column that shows it.
    pub fn push(&mut self, name: &str, ty: Type) {
        let field = self.store(name, ty);
        self.show(field);
    }

    /// As [`Layout::push`], for a field that may be NULL.
    pub fn push_nullable(&mut self, name: &str, ty: Type) {
        let field = self.store(name, ty);
        self.fields[field].nullable = true;
        self.show(field);
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub fn schema(&self) -> SchemaRef {
        let mut taken: HashSet<String> = self.fields.iter().map(|f| f.name.clone()).collect();
        let mut arrays = Vec::new();
        for field in &self.fields {
            if field.ty != Type::Numeric {
                arrays.push(arrow_schema::Field::new(&field.name, field.ty.arrow(), field.nullable));
                continue;
            }
            for (suffix, ty) in [("dec", field.ty.arrow()), ("wide", DataType::Binary)] {
                let mut name = format!("{}_{suffix}", field.name);
                while !taken.insert(name.clone()) {
                    name.push('_');
                }
                arrays.push(arrow_schema::Field::new(name, ty, true));
            }
        }
        Arc::new(Schema::new(arrays))
    }

    fn store(&mut self, name: &str, ty: Type) -> usize {
        let array = self.fields.last().map_or(0, |last| last.arrays().end);
        self.fields.push(Field { name: name.to_owned(), ty, nullable: false, array });
        self.fields.len() - 1
    }

    fn store_timestamp(&mut self, name: &str, timestamps: Timestamps) -> Option<usize> {
        (timestamps != Timestamps::Never).then(|| {
            let field = self.store(name, Type::Bigint);
            self.fields[field].nullable = timestamps == Timestamps::Lazy;
            field
        })
    }

    fn show(&mut self, field: usize) {
        let Field { name, ty, .. } = self.fields[field].clone();
        self.compute(&name, ty, Origin::Field(field));
    }

    fn compute(&mut self, name: &str, ty: Type, origin: Origin) {
        self.columns.push(Column { name: name.to_owned(), ty, origin });
    }
}
