//! The ways that a nest's files come into the database and leave it.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use nuthatch_model::Nid;
use nuthatch_nest::Package;
use pgrx::JsonB;
use pgrx::prelude::*;
use serde_json::{Value, json};

use crate::catalog::nests::{self, Mount};
use crate::error::{CORRUPTED, FORBIDDEN, INVALID, OrRaise, UNDEFINED, error, required};
use crate::pg::role::Role;

pub(super) fn read(source: Option<&str>, files: Option<JsonB>, bundle: Option<&[u8]>) -> Package {
    match (source, files, bundle) {
        (None, Some(JsonB(Value::Object(files))), None) => {
            Package::from_files(files.into_iter().map(|(path, value)| (path.clone(), content(&path, value)))).or_raise()
        }
        (None, None, Some(bundle)) => Package::from_bundle("bundle", bundle).or_raise(),
        (Some(source), None, None) if source.parse::<Nid>().is_ok() => {
            stored(source).unwrap_or_else(|| error(UNDEFINED, format!("no nest has NID {source}")).raise())
        }
        (Some(source), None, None) => Package::from_path(on_server(source)).or_raise(),
        _ => error(INVALID, "a nest needs either a source, files or a bundle")
            .hint("files is a JSON object of paths and their contents.")
            .raise(),
    }
}

fn content(path: &str, value: Value) -> Vec<u8> {
    match value {
        Value::String(text) => text.into_bytes(),
        Value::Object(ref fields) if let (1, Some(Value::String(encoded))) = (fields.len(), fields.get("base64")) => {
            let decoded = BASE64_STANDARD.decode(encoded.replace(char::is_whitespace, ""));
            decoded.unwrap_or_else(|cause| error(INVALID, format!("file {path:?} is not base64: {cause}")).raise())
        }
        // An ABI is JSON, so it may be given as itself instead of as a string.
        json => json.to_string().into_bytes(),
    }
}

pub(super) fn on_server(path: &str) -> &Path {
    if !Role::current().may_read_server_files() {
        let hint = "Pass the nest as files => '{\"nuthatch.toml\": \"...\"}', or be granted pg_read_server_files.";
        error(FORBIDDEN, "permission denied to read a nest from the server's disk").hint(hint).raise()
    }
    Path::new(path)
}

pub(super) fn stored(nid: &str) -> Option<Package> {
    Role::system()
        .run(None, || nests::package(&nid.to_ascii_lowercase()))
        .unwrap_or_else(|cause| error(CORRUPTED, cause).raise())
}

/// The files that a mount shows, or will once its migration is done.
pub(super) fn newest(mount: &Mount) -> Package {
    let nid = mount.next().map_or(mount.nid.clone(), |next| next.nid);
    stored(&nid).unwrap_or_else(|| error(CORRUPTED, format!("the files of nest {nid} are missing")).raise())
}

#[pg_extern]
fn export(alias: Option<&str>, tenant: Option<&str>) -> Vec<u8> {
    newest(&Mount::get(required(tenant, "tenant"), required(alias, "alias"))).to_bundle()
}

#[pg_extern]
fn files(alias: Option<&str>, tenant: Option<&str>) -> JsonB {
    let value = |content: &[u8]| match std::str::from_utf8(content) {
        Ok(text) if !text.contains('\0') => json!(text),
        _ => json!({ "base64": BASE64_STANDARD.encode(content) }),
    };
    let package = newest(&Mount::get(required(tenant, "tenant"), required(alias, "alias")));
    JsonB(package.files().map(|(path, content)| (path, value(content))).collect())
}
