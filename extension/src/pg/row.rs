//! A tuple that Postgres has lent to a callback.

use std::ffi::CStr;

use pgrx::{FromDatum, pg_sys};

pub struct Row {
    tuple: pg_sys::HeapTuple,
    descriptor: pg_sys::TupleDesc,
}

impl Row {
    /// # Safety
    /// The tuple has this descriptor, and both outlive the row.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple, descriptor: pg_sys::TupleDesc) -> Self {
        Self { tuple, descriptor }
    }

    /// All its columns as they are stored. NULLs take no bytes, and are marked in front of the rest.
    pub(super) fn bytes(&self) -> &[u8] {
        let header = std::mem::offset_of!(pg_sys::HeapTupleHeaderData, t_hoff);
        // SAFETY: the tuple has this length, which includes its header.
        unsafe { &std::slice::from_raw_parts((*self.tuple).t_data.cast(), (*self.tuple).t_len as usize)[header..] }
    }

    /// A column that is never NULL.
    pub fn get<T: Owned>(&self, column: &CStr) -> T {
        self.optional(column).unwrap_or_else(|| panic!("column {column:?} is null"))
    }

    pub fn optional<T: Owned>(&self, column: &CStr) -> Option<T> {
        // SAFETY: the column is checked to exist and to have a type that `T` can be read from.
        unsafe {
            let number = pg_sys::SPI_fnumber(self.descriptor, column.as_ptr());
            assert!(
                number > 0 && T::TYPES.contains(&pg_sys::SPI_gettypeid(self.descriptor, number)),
                "column {column:?} has changed"
            );
            let mut is_null = false;
            let datum = pg_sys::SPI_getbinval(self.tuple, self.descriptor, number, &mut is_null);
            T::from_datum(datum, is_null)
        }
    }
}

/// A value that borrows nothing from its tuple.
pub trait Owned: FromDatum {
    const TYPES: &[pg_sys::Oid];
}

macro_rules! owned {
    ($($ty:ty => $($oid:ident)|+;)*) => {$(
        impl Owned for $ty {
            const TYPES: &[pg_sys::Oid] = &[$(pg_sys::$oid),+];
        }
    )*};
}

owned! {
    bool => BOOLOID;
    i64 => INT8OID | TIMESTAMPTZOID;
    pg_sys::Oid => OIDOID;
    f64 => FLOAT8OID;
    String => TEXTOID;
    Vec<u8> => BYTEAOID;
    Vec<i64> => INT8ARRAYOID;
    Vec<String> => TEXTARRAYOID;
}
