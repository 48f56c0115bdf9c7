//! Reads a nest's SQL, and refuses any that could reach beyond the nest.
//!
//! A view's functions run as whoever reads it, a superuser perhaps. So the analysed tree of each
//! view is checked, before anything has run it, against what is known to be harmless.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use nuthatch_dialect::Translator;
use nuthatch_nest::{Dialect, Nest, Text};
use pgrx::PgSqlErrorCode;
use pgrx::prelude::*;

use super::dialect;
use crate::error::{FORBIDDEN, Report, error, on_error};
use crate::pg;
use crate::pg::node::{self, Node, child, function_name, is_builtin, items_of};

/// The built-in functions that are not immutable only because they read the clock, the time zone or
/// the locale, or take any type.
const HARMLESS: [&str; 24] = [
    "age",
    "anytextcat",
    "array_to_json",
    "array_to_string",
    "concat",
    "convert_from",
    "convert_to",
    "date",
    "extract",
    "format",
    "generate_series",
    "interval_",
    "json",
    "length",
    "make_timestamptz",
    "now",
    "row_to_json",
    "statement_timestamp",
    "textanycat",
    "time",
    "to_char",
    "to_date",
    "to_json",
    "to_timestamp",
];

/// Reads the SQL of one nest for one schema. It must run as the mount's owner, in that schema.
pub struct Fence<'f> {
    pub schema: &'f str,
    known_as: &'f str,
    pub dialect: Dialect,
    translator: RefCell<Translator>,
}

/// A `SELECT` that has been analysed and found harmless.
pub struct Select {
    pub query: Node<'static>,
    pub text: String,
}

impl Select {
    pub fn columns(&self) -> Vec<(String, pg_sys::Oid)> {
        let targets =
            items_of::<pg_sys::TargetEntry>(&self.query.cast::<pg_sys::Query>().expect("it is one").targetList);
        // SAFETY: an output column has a name.
        let column =
            |target: &pg_sys::TargetEntry| Some((unsafe { pg::string(target.resname) }, child(&target.expr)?.ty()));
        targets.into_iter().filter(|target| !target.resjunk).filter_map(column).collect()
    }
}

impl<'f> Fence<'f> {
    pub fn new(schema: &'f str, known_as: &'f str, nest: &Nest) -> Self {
        Self { schema, known_as, dialect: nest.dialect, translator: RefCell::new(dialect::translator(nest)) }
    }

    /// For a schema that has all its objects already.
    pub fn of_mounted(schema: &'f str, nest: &Nest) -> Self {
        let fence = Self::new(schema, schema, nest);
        let is_heap = |name: &&str| nest.tables.iter().all(|table| table.name != *name);
        nest.table_names().into_iter().filter(is_heap).for_each(|name| fence.learn(name));
        nest.entities.iter().for_each(|entity| fence.learn(&entity.name));
        nest.views.iter().for_each(|file| drop(fence.translate_views(file)));
        fence
    }

    /// Lets later SQL in DuckDB's dialect read a heap table that has been created.
    pub fn learn(&self, table: &str) {
        self.translator.borrow_mut().add(dialect::heap_relation(self.schema, table));
    }

    /// Analyses the `SELECT` of a check or a named query, whose parameters have these types.
    pub fn query(&self, file: &Text, params: &[pg_sys::Oid]) -> Select {
        self.select(&self.translate(file, self.dialect, Translator::query), params)
    }

    pub fn entity(&self, file: &Text, written_in: Dialect) -> Select {
        self.select(&self.translate(file, written_in, Translator::entity), &[])
    }

    fn translate(
        &self,
        file: &Text,
        written_in: Dialect,
        how: fn(&Translator, &str) -> Result<String, nuthatch_dialect::Error>,
    ) -> Text {
        match written_in {
            Dialect::Postgres => file.clone(),
            Dialect::Duckdb => {
                dialect::placed(file, 1, &dialect::or_raise(file, how(&self.translator.borrow(), &file.content)))
            }
        }
    }

    fn translate_views(&self, file: &Text) -> Vec<Text> {
        if self.dialect == Dialect::Postgres {
            return vec![file.clone()];
        }
        let statements = dialect::or_raise(file, self.translator.borrow_mut().views(&file.content));
        statements.iter().map(|statement| dialect::placed(file, statement.line, &statement.sql)).collect()
    }

    /// Creates the views of a file.
    pub fn install(&self, file: &Text) {
        self.translate_views(file).iter().for_each(|file| self.create_views(file));
    }

    fn create_views(&self, file: &Text) {
        for (at, _, statement) in statements(file) {
            let refuse =
                |code, problem: &str, remedy: &str| -> ! { place(file, at, code, problem).hint(remedy).raise() };
            let Some(view) = child(&statement.stmt).and_then(Node::cast::<pg_sys::ViewStmt>) else {
                refuse(FORBIDDEN, "only CREATE VIEW is allowed here", "Remove the statement.");
            };
            // SAFETY: a view statement names its view.
            let (target, name) = unsafe { (&mut *view.view, pg::string((*view.view).relname)) };
            relations(child(&view.query).expect("a view has a query"), &mut |relation| self.unqualify(relation));
            self.unqualify(target);
            if !target.schemaname.is_null()
                || target.relpersistence as u8 != pg_sys::RELPERSISTENCE_PERMANENT
                || !view.options.is_null()
            {
                refuse(
                    FORBIDDEN,
                    "a view cannot be temporary, have options or be in another schema",
                    "Write CREATE VIEW name AS SELECT ...",
                );
            }
            located_from(file, 0, at, || pg::sql::utility(statement, &file.content));
            located(file, at, || check_view(self.schema, &name));
        }
    }

    /// The names of the relations that a file of Postgres SQL reads.
    pub fn reads(file: &Text) -> Vec<String> {
        let mut names = Vec::new();
        for select in statements(file)
            .into_iter()
            .filter_map(|(.., statement)| child(&statement.stmt))
            .filter(|node| node.tag() == pg_sys::NodeTag::T_SelectStmt)
        {
            // SAFETY: a relation has a name.
            relations(select, &mut |relation| names.push(unsafe { pg::string(relation.relname) }));
        }
        names
    }

    fn select(&self, file: &Text, params: &[pg_sys::Oid]) -> Select {
        let is_select =
            |statement: &pg_sys::RawStmt| child(&statement.stmt).and_then(Node::cast::<pg_sys::SelectStmt>).is_some();
        let (at, text, statement) = match statements(file)[..] {
            [only] if is_select(only.2) => only,
            _ => place(file, 0, FORBIDDEN, "exactly one SELECT is allowed here").hint("Remove all else.").raise(),
        };
        relations(child(&statement.stmt).expect("it is a select"), &mut |relation| {
            if !relation.schemaname.is_null() {
                let remedy = "Leave the schema out: the SQL can read only the nest's own relations.";
                place(file, relation.location.max(0) as usize, FORBIDDEN, "a relation is named with a schema")
                    .hint(remedy)
                    .raise();
            }
        });
        let source = pg::c_string(&file.content);
        // SAFETY: the tree is made in the current memory context, which outlives the call that mounts.
        let query = located(file, 0, || unsafe {
            let (statement, count) = (std::ptr::from_ref(statement).cast_mut(), params.len() as i32);
            Node::new(pg_sys::parse_analyze_fixedparams(
                statement,
                source.as_ptr(),
                params.as_ptr(),
                count,
                std::ptr::null_mut(),
            ))
        });
        let query = query.expect("a select is analysed");
        located(file, at, || check_query(query, self.schema));
        Select { query, text: text.to_owned() }
    }

    fn unqualify(&self, relation: &mut pg_sys::RangeVar) {
        // SAFETY: it is null or a C string.
        if unsafe { pg::string(relation.schemaname) } == self.known_as {
            relation.schemaname = std::ptr::null_mut();
        }
    }
}

/// Each statement's first byte, its text and its tree.
fn statements(file: &Text) -> Vec<(usize, &str, &'static pg_sys::RawStmt)> {
    let source = pg::c_string(&file.content);
    // SAFETY: the parser returns a list of statements in the current memory context.
    let list =
        located(file, 0, || unsafe { pg_sys::raw_parser(source.as_ptr(), pg_sys::RawParseMode::RAW_PARSE_DEFAULT) });
    let place = |statement: Node<'_>| {
        // SAFETY: as above.
        let statement = unsafe { &*statement.raw::<pg_sys::RawStmt>() };
        let from = statement.stmt_location.max(0) as usize;
        let to = if statement.stmt_len > 0 { from + statement.stmt_len as usize } else { file.content.len() };
        let at = from + leading_comments(&file.content[from..to]);
        (at, &file.content[at..to], statement)
    };
    node::items(&list).into_iter().map(place).collect()
}

/// Calls `visit` for each relation that a `SELECT` names, before it is analysed.
fn relations(select: Node<'_>, mut visit: &mut dyn FnMut(&mut pg_sys::RangeVar)) {
    #[pg_guard]
    unsafe extern "C-unwind" fn walk(node: *mut pg_sys::Node, visit: *mut c_void) -> bool {
        // SAFETY: `visit` is the closure below, and the walker passes nodes of the same tree.
        unsafe {
            if Node::new(node).is_some_and(|node| node.tag() == pg_sys::NodeTag::T_RangeVar) {
                (*visit.cast::<&mut dyn FnMut(&mut pg_sys::RangeVar)>())(&mut *node.cast());
            }
            pg_sys::raw_expression_tree_walker(node, Some(walk), visit)
        }
    }
    // SAFETY: as above.
    unsafe { pg_sys::raw_expression_tree_walker(select.raw(), Some(walk), (&raw mut visit).cast()) };
}

pub fn check_view(schema: &str, name: &str) {
    // SAFETY: the view exists, and is open while its query is copied.
    let query = unsafe {
        let relation = pgrx::PgRelation::with_lock(pg::relation(schema, name), pg_sys::AccessShareLock as i32);
        Node::new(pg_sys::get_view_query(relation.as_ptr())).expect("a view has a query").copy()
    };
    check_query(query, schema);
}

fn check_query(query: Node<'_>, schema: &str) {
    // SAFETY: the name is a C string.
    let namespace = unsafe { pg_sys::get_namespace_oid(pg::c_string(schema).as_ptr(), false) };
    query.walk(&mut |node| {
        if let Some(what) = check(node, namespace) {
            let remedy =
                "A nest's SQL can read the nest's own tables and views, with functions that reach nothing else.";
            error(FORBIDDEN, format!("a view cannot use {what}")).hint(remedy).raise();
        }
    });
}

/// What a node uses that it may not.
fn check(node: Node<'_>, namespace: pg_sys::Oid) -> Option<String> {
    use pg_sys::NodeTag::*;
    #[pg_guard]
    unsafe extern "C-unwind" fn is_refused(function: pg_sys::Oid, found: *mut c_void) -> bool {
        let name = function_name(function);
        // SAFETY: `found` is the variable below, and the rest only reads the catalog.
        unsafe {
            let is_pure =
                pg_sys::func_volatile(function) as u8 == pg_sys::PROVOLATILE_IMMUTABLE && !name.starts_with("pg_");
            let is_harmless = HARMLESS.iter().any(|prefix| name.starts_with(prefix))
                && !name.contains("_populate_")
                && name != "format_type";
            let is_ours = pg::string(pg_sys::get_namespace_name(pg_sys::get_func_namespace(function))) == "nuthatch";
            let is_allowed = if is_ours { is_pure } else { is_builtin(function) && (is_pure || is_harmless) };
            *found.cast::<String>() = name;
            !is_allowed
        }
    }
    // SAFETY: these only read the node and the catalog.
    unsafe {
        let mut function = String::new();
        if pg_sys::check_functions_in_node(node.raw(), Some(is_refused), (&raw mut function).cast()) {
            return Some(format!("function {function:?}"));
        }
        if let Some(entry) = node.cast::<pg_sys::RangeTblEntry>() {
            let is_foreign =
                entry.rtekind == pg_sys::RTEKind::RTE_RELATION && pg_sys::get_rel_namespace(entry.relid) != namespace;
            return is_foreign.then(|| format!("relation {:?}", pg::string(pg_sys::get_rel_name(entry.relid))));
        }
        if let Some(query) = node.cast::<pg_sys::Query>() {
            let clauses = [&query.sortClause, &query.groupClause, &query.distinctClause]
                .into_iter()
                .flat_map(items_of::<pg_sys::SortGroupClause>);
            let windows = node::items(&query.windowClause)
                .into_iter()
                .flat_map(|window| items_of(&(*window.raw::<pg_sys::WindowClause>()).orderClause));
            if clauses.chain(windows).any(|clause| !is_builtin(clause.sortop)) {
                return Some("a sort operator that is not built in".to_owned());
            }
            return (!query.rowMarks.is_null() || query.commandType != pg_sys::CmdType::CMD_SELECT)
                .then(|| "locks or writes".to_owned());
        }
        if let Some(value) = node.cast::<pg_sys::SQLValueFunction>() {
            return (value.type_ == pg_sys::NAMEOID).then(|| "the session's user, database or schema".to_owned());
        }
        match node.tag() {
            T_Aggref
                if items_of::<pg_sys::SortGroupClause>(&(*node.raw::<pg_sys::Aggref>()).aggorder)
                    .iter()
                    .any(|c| !is_builtin(c.sortop)) =>
            {
                Some("a sort operator that is not built in".to_owned())
            }
            T_XmlExpr | T_TableFunc | T_TableSampleClause | T_NextValueExpr | T_CoerceToDomain => {
                Some("XML, sampling, sequences or domains".to_owned())
            }
            T_Const | T_Var | T_FuncExpr | T_RelabelType | T_CoerceViaIO | T_ArrayCoerceExpr | T_ArrayExpr
            | T_RowExpr => check_type(node.ty(), namespace),
            T_RangeTblFunction => {
                let declared = (*node.raw::<pg_sys::RangeTblFunction>()).funccoltypes.as_ref()?;
                (0..declared.length as usize).find_map(|i| check_type((*declared.elements.add(i)).oid_value, namespace))
            }
            _ => None,
        }
    }
}

fn check_type(ty: pg_sys::Oid, namespace: pg_sys::Oid) -> Option<String> {
    // SAFETY: these only read the catalog.
    let (name, is_own_row) =
        unsafe { (pg::type_name(ty), pg_sys::get_rel_namespace(pg_sys::get_typ_typrelid(ty)) == namespace) };
    let is_plain = is_builtin(ty) && !["reg", "aclitem", "xml", "pg_"].iter().any(|prefix| name.starts_with(prefix));
    (!is_plain && !is_own_row).then(|| format!("type {name}"))
}

/// Runs `work` on the SQL that begins at byte `start`, and gives an error its file and line.
pub fn located<T>(file: &Text, start: usize, work: impl FnOnce() -> T) -> T {
    located_from(file, start, start, work)
}

/// An error that has no position of its own is put at byte `otherwise`.
fn located_from<T>(file: &Text, start: usize, otherwise: usize, work: impl FnOnce() -> T) -> T {
    #[pg_guard]
    unsafe extern "C-unwind" fn note_position(position: *mut c_void) {
        // SAFETY: Postgres calls this while it builds an error, with the cell below.
        unsafe { (*position.cast::<Cell<i32>>()).set(pg_sys::geterrposition().max(pg_sys::getinternalerrposition())) };
    }
    let position = Cell::new(0);
    // SAFETY: the callback is taken off the stack before `position` goes, on either way out.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut callback = pg_sys::ErrorContextCallback {
            previous,
            callback: Some(note_position),
            arg: (&raw const position).cast_mut().cast(),
        };
        pg_sys::error_context_stack = &raw mut callback;
        let result = on_error(work, |report| {
            pg_sys::error_context_stack = previous;
            let offset = file.content[start..]
                .char_indices()
                .nth((position.get() - 1).max(0) as usize)
                .map_or(file.content.len(), |(at, _)| start + at);
            let located = place(
                file,
                if position.get() > 0 { offset } else { otherwise },
                report.sql_error_code(),
                report.message(),
            );
            Some(located.detail(report.detail().unwrap_or("")).hint(report.hint().unwrap_or("Correct the SQL.")))
        });
        pg_sys::error_context_stack = previous;
        result
    }
}

fn place(file: &Text, at: usize, code: PgSqlErrorCode, problem: &str) -> Report {
    error(code, file.error(at..at, problem, "").to_string())
}

/// The bytes of white space and line comments before a statement, which the parser counts into it.
fn leading_comments(statement: &str) -> usize {
    let mut rest = statement.trim_ascii_start();
    while let Some(end) = rest.strip_prefix("--").and_then(|_| rest.find(['\n', '\r'])) {
        rest = rest[end..].trim_ascii_start();
    }
    statement.len() - rest.len()
}
