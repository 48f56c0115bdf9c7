//! How names in a nest become names in Postgres.

use std::collections::HashSet;

use nuthatch_model::Identity;

const MAX_NAME_BYTES: usize = 63;

/// Lower-cases each capital and puts `_` before it, unless it comes first.
pub fn snake(name: &str) -> String {
    let mut snake = String::new();
    for (i, c) in name.chars().enumerate() {
        if c.is_ascii_uppercase() && i > 0 {
            snake.push('_');
        }
        snake.push(c.to_ascii_lowercase());
    }
    snake
}

/// Shortens a name that Postgres would cut, with a hash that keeps it distinct.
pub fn fit(name: &str) -> String {
    if name.len() <= MAX_NAME_BYTES {
        return name.to_owned();
    }
    let hash = alloy_primitives::hex::encode(&Identity::new("name").bytes(name).finish()[..4]);
    format!("{}_{hash}", &name[..name.floor_char_boundary(MAX_NAME_BYTES - 1 - hash.len())])
}

/// Whether a name is 1 to 63 letters, digits, `_` and `-`.
pub fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

/// The names in use among the columns of a table or the tables of a nest.
#[derive(Default)]
pub(crate) struct Names(HashSet<String>);

impl Names {
    /// For a table's parameters: its implicit columns and Postgres's system columns are taken.
    pub fn of_columns() -> Self {
        let implicit = nuthatch_model::Layout::event(nuthatch_model::Timestamps::Always).columns;
        let system = ["tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"].map(String::from);
        Self(implicit.into_iter().map(|column| column.name).chain(system).collect())
    }

    /// Takes `name` in lower case, with `_` appended until it is free.
    pub fn take(&mut self, name: &str) -> String {
        let mut name = name.to_ascii_lowercase();
        while !self.0.insert(fit(&name)) {
            name.push('_');
        }
        fit(&name)
    }
}
