//! Runs SQL through SPI. Values are always parameters, and a fixed statement is planned once.

use std::cell::RefCell;
use std::collections::HashMap;

use pgrx::{IntoDatum, pg_sys};

use super::{Row, c_string};

pub struct Arg(pg_sys::Oid, Option<pg_sys::Datum>);

impl Arg {
    /// # Safety
    /// The datum has the type.
    pub unsafe fn new(ty: pg_sys::Oid, datum: pg_sys::Datum) -> Self {
        Self(ty, Some(datum))
    }
}

pub fn arg<T: IntoDatum>(value: T) -> Arg {
    Arg(T::type_oid(), value.into_datum())
}

/// Runs a statement with arguments. The result is how many rows it changed, or with a closure
/// after `=>`, the rows that it returned.
macro_rules! sql {
    ($text:expr $(, $value:expr)* => $read:expr) => {
        $crate::pg::sql::run($text, || vec![$($crate::pg::sql::arg($value)),*], $read).1
    };
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::pg::sql::run($text, || vec![$($crate::pg::sql::arg($value)),*], |_| ()).0
    };
}
pub(crate) use sql;

thread_local! {
    static PLANS: RefCell<HashMap<(String, Vec<pg_sys::Oid>), pg_sys::SPIPlanPtr>> = RefCell::default();
}

pub fn run<T>(text: &str, args: impl FnOnce() -> Vec<Arg>, read: impl FnMut(&Row) -> T) -> (u64, Vec<T>) {
    // SAFETY: the arguments and results live in SPI's memory, and are used before it is released.
    // After an error, the abort closes the connection.
    unsafe {
        pg_sys::SPI_connect();
        let args = args();
        let mut key = (text.to_owned(), args.iter().map(|arg| arg.0).collect::<Vec<_>>());
        let plan = PLANS.with_borrow(|plans| plans.get(&key).copied()).unwrap_or_else(|| {
            let plan = pg_sys::SPI_prepare(c_string(text).as_ptr(), key.1.len() as i32, key.1.as_mut_ptr());
            pg_sys::SPI_keepplan(plan);
            PLANS.with_borrow_mut(|plans| plans.insert(key, plan));
            plan
        });
        let mut values: Vec<_> = args.iter().map(|arg| arg.1.unwrap_or(pg_sys::Datum::null())).collect();
        let nulls: Vec<_> = args.iter().map(|arg| if arg.1.is_some() { b' ' } else { b'n' }).collect();
        assert!(pg_sys::SPI_execute_plan(plan, values.as_mut_ptr(), nulls.as_ptr().cast(), false, 0) >= 0);
        finish(read)
    }
}

/// Reads what the last statement returned, and ends the connection.
unsafe fn finish<T>(mut read: impl FnMut(&Row) -> T) -> (u64, Vec<T>) {
    // SAFETY: the caller has connected and run a statement.
    unsafe {
        let (count, table) = (pg_sys::SPI_processed, pg_sys::SPI_tuptable);
        let rows = (0..if table.is_null() { 0 } else { count as usize })
            .map(|i| Row::new(*(*table).vals.add(i), (*table).tupdesc));
        let rows = rows.map(|row| super::node::scratch(|| read(&row))).collect();
        pg_sys::SPI_finish();
        (count, rows)
    }
}

/// Runs a statement that cannot take parameters. Every name and text in it must have been quoted.
pub fn ddl(text: &str) {
    run_once(text, |_| ());
}

pub fn run_once<T>(text: &str, read: impl FnMut(&Row) -> T) -> (u64, Vec<T>) {
    // SAFETY: the text is a C string that outlives the call.
    unsafe {
        pg_sys::SPI_connect();
        assert!(pg_sys::SPI_execute(c_string(text).as_ptr(), false, 0) >= 0);
        finish(read)
    }
}

/// Runs a statement such as `CREATE VIEW` that has been parsed from `source`.
pub fn utility(statement: &pg_sys::RawStmt, source: &str) {
    let mut planned = pg_sys::PlannedStmt {
        type_: pg_sys::NodeTag::T_PlannedStmt,
        commandType: pg_sys::CmdType::CMD_UTILITY,
        utilityStmt: statement.stmt,
        stmt_location: statement.stmt_location,
        stmt_len: statement.stmt_len,
        ..Default::default()
    };
    let context = pg_sys::ProcessUtilityContext::PROCESS_UTILITY_QUERY;
    // SAFETY: the statement is a node, and needs no parameters and no receiver.
    unsafe {
        let (params, environment) = (std::ptr::null_mut(), std::ptr::null_mut());
        pg_sys::ProcessUtility(
            &mut planned,
            c_string(source).as_ptr(),
            true,
            context,
            params,
            environment,
            pg_sys::None_Receiver,
            std::ptr::null_mut(),
        );
        pg_sys::CommandCounterIncrement();
    }
}
