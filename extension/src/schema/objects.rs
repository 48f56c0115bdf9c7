//! What a mount's schema holds, as Postgres's catalog describes it.

use crate::pg::role::Role;
use crate::pg::sql::{ddl, sql};
use crate::pg::{literal, quote};

/// In the order that they can depend on each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Table,
    /// Any heap table, so also an errand's.
    Entity,
    View,
    Function,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Table, Self::Entity, Self::View, Self::Function];

    pub fn keyword(self) -> &'static str {
        ["FOREIGN TABLE", "TABLE", "VIEW", "FUNCTION"][self as usize]
    }

    pub fn name(self) -> &'static str {
        ["table", "entity", "view", "function"][self as usize]
    }
}

#[derive(Clone)]
pub struct Object {
    pub name: String,
    pub kind: Kind,
    /// A function has one, whose type is its signature.
    pub columns: Vec<Column>,
    /// The SQL of a view or a function, or the key of an entity.
    pub definition: String,
    pub comment: String,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// With its collation.
    pub ty: String,
    pub comment: String,
}

impl Object {
    /// The objects that a mount has put in a schema, each after those that it depends on. Names in
    /// that schema are unqualified, so that the objects can be made again in another.
    pub fn all(schema: &str) -> Vec<Self> {
        let read = || {
            sql!(
                "SELECT strpos('frv', relkind::text)::bigint - 1 AS kind, c.oid, relname::text AS name, names, types, comments,
                    coalesce(obj_description(c.oid, 'pg_class'), '') AS comment, coalesce(CASE relkind
                        WHEN 'v' THEN rtrim(pg_get_viewdef(c.oid), ';')
                        WHEN 'r' THEN (SELECT pg_get_constraintdef(k.oid) FROM pg_constraint k WHERE conrelid = c.oid AND contype = 'p')
                    END, '') AS definition
                FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
                    SELECT coalesce(array_agg(attname::text ORDER BY attnum), '{}') AS names,
                        coalesce(array_agg(format_type(atttypid, atttypmod) || CASE WHEN attcollation IN (0, 100) THEN ''
                            ELSE ' COLLATE ' || attcollation::regcollation::text END ORDER BY attnum), '{}') AS types,
                        coalesce(array_agg(coalesce(col_description(c.oid, attnum), '') ORDER BY attnum), '{}') AS comments
                    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                ) a
                WHERE nspname = $1 AND relowner = nspowner AND relkind IN ('f', 'r', 'v')
                UNION ALL
                SELECT 3, p.oid, proname::text, ARRAY['signature'],
                    ARRAY[format('(%s) RETURNS %s', pg_get_function_arguments(p.oid), pg_get_function_result(p.oid))], ARRAY[''], '', prosrc
                FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = $1 AND proowner = nspowner
                ORDER BY 1, 2",
                schema => |row| {
                    let [names, types, comments] = [c"names", c"types", c"comments"].map(|list| row.get::<Vec<String>>(list));
                    let columns = names.into_iter().zip(types).zip(comments).map(|((name, ty), comment)| Column { name, ty, comment });
                    let [name, definition, comment] = [c"name", c"definition", c"comment"].map(|text| row.get(text));
                    Self { name, kind: Kind::ALL[row.get::<i64>(c"kind") as usize], columns: columns.collect(), definition, comment }
                }
            )
        };
        Role::owner().run(Some(schema), read)
    }

    pub fn path(&self, schema: &str) -> String {
        format!("{}.{}", quote(schema), quote(&self.name))
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The object among `others` that has its name. Functions have names of their own.
    pub fn counterpart<'o>(&self, others: &'o [Self]) -> Option<&'o Self> {
        others
            .iter()
            .find(|other| other.name == self.name && (other.kind == Kind::Function) == (self.kind == Kind::Function))
    }

    /// Its columns that `next` lacks, or has with another type.
    pub fn lost_columns(&self, next: &Self) -> Vec<&Column> {
        self.columns.iter().filter(|column| next.column(&column.name).is_none_or(|own| own.ty != column.ty)).collect()
    }

    /// Whether it can be changed into `next` without being dropped.
    pub fn can_become(&self, next: &Self) -> bool {
        self.kind == next.kind
            && (matches!(self.kind, Kind::Table | Kind::Entity) || self.lost_columns(next).is_empty())
    }

    /// What its readers would lose if `next` took its place.
    pub fn breaks(&self, next: Option<&Self>) -> Vec<String> {
        let Some(next) = next else { return vec!["removed".to_owned()] };
        if next.kind != self.kind {
            return vec![format!("changes from {} to {}", self.kind.name(), next.kind.name())];
        }
        let lost = |column: &Column| match next.column(&column.name) {
            Some(other) if self.kind == Kind::Function => format!("changes from {} to {}", column.ty, other.ty),
            Some(other) => format!("column {:?} changes from {} to {}", column.name, column.ty, other.ty),
            None => format!("column {:?} is removed", column.name),
        };
        self.lost_columns(next).into_iter().map(lost).collect()
    }

    /// Gives the object of this name in a schema, which is now as `current`, this one's comments.
    pub fn comment_on(&self, schema: &str, current: &Self) {
        if self.comment != current.comment {
            ddl(&format!("COMMENT ON {} {} IS {}", self.kind.keyword(), self.path(schema), literal(&self.comment)));
        }
        for column in &self.columns {
            if column.comment != current.column(&column.name).map_or("", |current| &current.comment) {
                ddl(&format!(
                    "COMMENT ON COLUMN {}.{} IS {}",
                    self.path(schema),
                    quote(&column.name),
                    literal(&column.comment)
                ));
            }
        }
    }
}

/// A named query. It runs as its owner, so that a role can be granted it without the tables.
pub fn function(schema: &str, name: &str, signature: &str, body: &str) -> String {
    let (schema, name) = (quote(schema), quote(name));
    format!(
        "CREATE OR REPLACE FUNCTION {schema}.{name}{signature} LANGUAGE sql STABLE SECURITY DEFINER
        SET search_path = {schema}, pg_temp SET standard_conforming_strings = on AS {}",
        literal(body)
    )
}
