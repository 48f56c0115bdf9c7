//! The types that a nest can give to the values in an IPFS document.

use serde::Deserialize;

use crate::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DocumentType {
    String,
    Number,
    U64,
    I64,
    Bool,
    Address,
}

impl DocumentType {
    pub fn stored(self) -> Type {
        match self {
            Self::String | Self::Number => Type::Text,
            Self::U64 => Type::Numeric,
            Self::I64 => Type::Bigint,
            Self::Bool => Type::Bool,
            Self::Address => Type::Fixed(20),
        }
    }
}
