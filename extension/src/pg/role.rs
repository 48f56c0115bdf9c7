//! Runs code as another role, in a way that the code cannot leave.

use std::ffi::CStr;

use pgrx::pg_sys;

use super::c_string;

#[derive(Clone, Copy)]
pub struct Role(pg_sys::Oid);

impl Role {
    pub fn current() -> Self {
        // SAFETY: a connected process has a user.
        Self(unsafe { pg_sys::GetUserId() })
    }

    /// The superuser that the cluster began with, which may use the extension's tables.
    pub fn system() -> Self {
        Self(pg_sys::Oid::from(10))
    }

    /// The role that owns the objects of every mount.
    pub fn owner() -> Self {
        Self::named(c"nuthatch_owner")
    }

    pub fn with_oid(oid: u32) -> Self {
        Self(oid.into())
    }

    fn named(name: &CStr) -> Self {
        // SAFETY: the name is a C string.
        Self(unsafe { pg_sys::get_role_oid(name.as_ptr(), false) })
    }

    pub fn is_superuser(self) -> bool {
        // SAFETY: it only reads the catalog.
        unsafe { pg_sys::superuser_arg(self.0) }
    }

    pub fn may_read_server_files(self) -> bool {
        // SAFETY: it only reads the catalog.
        unsafe { pg_sys::has_privs_of_role(self.0, Self::named(c"pg_read_server_files").0) }
    }

    /// Runs `work` as this role, with `schema` or else only `pg_catalog` on the search path, and
    /// with fixed values for the settings that decide what SQL text means.
    pub fn run<T>(self, schema: Option<&str>, work: impl FnOnce() -> T) -> T {
        let path = format!("{}, pg_temp", schema.map_or("pg_catalog".to_owned(), super::quote));
        let pinned = [
            (c"search_path", path.as_str()),
            (c"standard_conforming_strings", "on"),
            (c"transform_null_equals", "off"),
            (c"timezone", "UTC"),
            (c"datestyle", "ISO, YMD"),
        ];
        // SAFETY: the user and the settings are put back here, or after an error by the abort.
        unsafe {
            let (mut user, mut context) = (pg_sys::InvalidOid, 0);
            pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
            let restricted = pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION;
            pg_sys::SetUserIdAndSecContext(self.0, context | restricted as i32);
            let level = pg_sys::NewGUCNestLevel();
            pinned.into_iter().for_each(|(name, value)| set(name, value, pg_sys::GucAction::GUC_ACTION_SAVE));
            let result = work();
            pg_sys::AtEOXact_GUC(false, level);
            pg_sys::SetUserIdAndSecContext(user, context);
            result
        }
    }
}

pub fn set(name: &CStr, value: &str, action: pg_sys::GucAction::Type) {
    let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_SESSION);
    // SAFETY: both are C strings that outlive the call.
    unsafe {
        pg_sys::set_config_option(name.as_ptr(), c_string(value).as_ptr(), context, source, action, true, 0, false)
    };
}
