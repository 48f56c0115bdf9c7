//! A relation as the standalone shows it: which columns it has, under what names, in what order.

use nuthatch_model::Type;
use nuthatch_nest::names::fit;

use crate::cast::{OnError, Target};
use crate::scope::{Field, Mode, quote};
use crate::value::{MAX_DIGITS, Ty, Value};
use crate::{Column, Origin, Result};

/// The standalone's implicit columns, in its order.
const IMPLICIT: [&str; 7] =
    ["block_number", "block_hash", "block_timestamp", "tx_hash", "log_index", "address", "_seq"];
/// Names that are taken here and free there, so that a parameter has `_` appended only here.
const OURS: [&str; 8] = ["block_time", "tx_index", "tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"];

#[derive(PartialEq)]
pub struct Table {
    columns: Vec<Shown>,
    is_view: bool,
}

#[derive(PartialEq)]
struct Shown {
    name: String,
    /// Its name in Postgres.
    stored: String,
    ty: Ty,
    has_companions: bool,
}

impl Table {
    pub fn stored(mut columns: Vec<Column>) -> Self {
        columns.retain(|column| column.origin != Origin::Implicit || !OURS.contains(&column.name.as_str()));
        columns.sort_by_key(|column| {
            let place = IMPLICIT.iter().position(|name| column.origin == Origin::Implicit && *name == column.name);
            place.unwrap_or(IMPLICIT.len())
        });
        let show = |column: Column| {
            let is_parameter = matches!(column.origin, Origin::Parameter { .. });
            let [native, text] = match column.ty {
                Type::Bool => [Ty::Bool, Ty::BoolText],
                Type::Integer | Type::Bigint => [Ty::Integer, Ty::IntegerText],
                Type::Numeric => [Ty::Huge, Ty::HugeText],
                Type::Fixed(_) | Type::Bytes | Type::Text => [Ty::Text, Ty::Text],
                Type::Json => [Ty::Json, Ty::JsonText],
                Type::Time => [Ty::Instant, Ty::Instant],
            };
            let original = column.name.strip_suffix('_').filter(|name| is_parameter && OURS.contains(name));
            Shown {
                name: original.unwrap_or(&column.name).to_owned(),
                ty: if is_parameter { text } else { native },
                has_companions: matches!(column.origin, Origin::Parameter { has_companions: true }),
                stored: column.name,
            }
        };
        Self { columns: columns.into_iter().map(show).collect(), is_view: false }
    }

    pub fn view(columns: &[(String, Ty)]) -> Self {
        let show = |(name, ty): &(String, Ty)| Shown {
            name: name.clone(),
            stored: name.clone(),
            ty: ty.clone(),
            has_companions: false,
        };
        Self { columns: columns.iter().map(show).collect(), is_view: true }
    }

    /// Its columns, read through an alias, and after them their companions.
    pub fn fields(&self, alias: &str, mode: Mode) -> Result<Vec<Field>> {
        let (mut fields, mut companions) = (Vec::new(), Vec::new());
        for column in &self.columns {
            let ty = if mode == Mode::Entity { column.ty.native() } else { column.ty.clone() };
            let value = Value::new(format!("{alias}.{}", quote(&column.stored)), ty);
            if column.has_companions {
                let decimal = value.clone().cast(&Target::Decimal(MAX_DIGITS, 0), OnError::Null)?;
                let overflow = format!("({0} <= -1e{MAX_DIGITS} OR {0} >= 1e{MAX_DIGITS})", value.sql);
                companions.push(Field::column(fit(&format!("{}_dec", column.name)), decimal));
                companions
                    .push(Field::column(fit(&format!("{}_overflow", column.name)), Value::new(overflow, Ty::Bool)));
            }
            fields.push(Field::column(column.name.clone(), value));
        }
        companions.retain(|companion| fields.iter().all(|field| field.name != companion.name));
        fields.append(&mut companions);
        Ok(fields)
    }
}
