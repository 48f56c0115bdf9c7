//! The authored files of a nest, by path.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

const MAX_FILES: usize = 10_000;
const MAX_BYTES: usize = 64 << 20;

/// Top-level names that hold derived state and are no part of a package.
const DERIVED: [&str; 3] = ["nuthatch.redb", "segments", "maintained"];

/// Names of what tools leave in a directory, at any depth. Hidden files, `.env` among them, too.
fn is_litter(name: &str) -> bool {
    name.starts_with('.') || name == "node_modules"
}

#[derive(Clone, Debug, Default)]
pub struct Package {
    files: BTreeMap<String, Vec<u8>>,
    bytes: usize,
}

impl Package {
    pub fn from_files(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<Self> {
        let mut package = Self::default();
        for (path, content) in files {
            let path = normalize(&path)?;
            if is_authored(&path) {
                package.insert(path, content)?;
            }
        }
        Ok(package)
    }

    /// From a directory, or a file that is a bundle.
    pub fn from_path(path: &Path) -> Result<Self> {
        if path.is_file() {
            Self::from_bundle(&path.to_string_lossy(), &read_file(path)?)
        } else {
            Self::from_directory(path)
        }
    }

    pub fn from_directory(root: &Path) -> Result<Self> {
        let root = root.canonicalize().map_err(|e| unreadable(root, &e))?;
        let relative = |path: &Path| path.strip_prefix(&root).unwrap_or(path).to_string_lossy().into_owned();
        let mut names = std::fs::read_dir(&root).map_err(|e| unreadable(&root, &e))?.flatten();
        if !names.any(|entry| entry.file_name().eq_ignore_ascii_case("nuthatch.toml")) {
            let remedy = "Give the directory that holds the nest's nuthatch.toml.";
            return Err(Error::new(&root.to_string_lossy(), "has no nuthatch.toml", remedy));
        }

        let mut package = Self::default();
        let walk = walkdir::WalkDir::new(&root).min_depth(1).follow_links(true).into_iter();
        for entry in walk.filter_entry(|entry| is_authored(&relative(entry.path()))) {
            let entry = entry.map_err(|e| unreadable(e.path().unwrap_or(&root), &e))?;
            let path = entry.path();
            if entry.path_is_symlink() && !path.canonicalize().is_ok_and(|target| target.starts_with(&root)) {
                let remedy = "Replace the link with a copy of what it points to.";
                return Err(Error::new(&relative(path), "links to a place outside the nest", remedy));
            }
            if entry.file_type().is_file() {
                package.insert(normalize(&relative(path))?, read_file(path)?)?;
            }
        }
        Ok(package)
    }

    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.files.iter().map(|(path, content)| (path.as_str(), content.as_slice()))
    }

    /// Whether there is a file at `path`, or a folder if `path` ends in a slash.
    pub fn has(&self, path: &str) -> bool {
        let mut paths = self.files.keys().map(|p| p.to_ascii_lowercase());
        paths.any(|p| p == path || (path.ends_with('/') && p.starts_with(path)))
    }

    /// The file at `path`, or else the one whose path differs from it only in letter case.
    pub fn text(&self, path: &str) -> Result<Option<Text>> {
        let path = normalize(path)?;
        if let Some(content) = self.files.get(&path) {
            return Text::decode(&path, content).map(Some);
        }
        match self.files().filter(|(p, _)| p.eq_ignore_ascii_case(&path)).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [(path, content)] => Text::decode(path, content).map(Some),
            [(a, _), (b, _), ..] => {
                Err(Error::new(&path, format!("could be \"{a}\" or \"{b}\""), "Spell the path as the file is named."))
            }
        }
    }

    /// The files directly in a folder that have an extension, in byte order of their names.
    pub fn folder(&self, folder: &str, extension: &str) -> Result<Vec<Text>> {
        let wanted = |path: &Path| {
            path.parent().is_some_and(|parent| parent.as_os_str().eq_ignore_ascii_case(folder))
                && path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
        };
        let files = self.files().filter(|(path, _)| wanted(Path::new(path)));
        files.map(|(path, content)| Text::decode(path, content)).collect()
    }

    fn insert(&mut self, path: String, content: Vec<u8>) -> Result<()> {
        self.bytes += content.len();
        if self.bytes > MAX_BYTES || self.files.len() >= MAX_FILES {
            let problem = format!("takes the nest past {} MB or {MAX_FILES} files", MAX_BYTES >> 20);
            return Err(Error::new(&path, problem, "Move unrelated files out of the nest."));
        }
        match self.files.insert(path.clone(), content) {
            Some(_) => Err(Error::new(&path, "is given twice", "Give each file once.")),
            None => Ok(()),
        }
    }
}

/// A file's bytes, unless there are more than a package or its bundle can have.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    let (mut content, most) = (Vec::new(), 2 * MAX_BYTES);
    match std::fs::File::open(path).and_then(|file| file.take(most as u64).read_to_end(&mut content)) {
        Ok(length) if length < most => Ok(content),
        Ok(_) => Err(Error::new(
            &path.to_string_lossy(),
            format!("takes the nest past {} MB", MAX_BYTES >> 20),
            "Move it out of the nest.",
        )),
        Err(cause) => Err(unreadable(path, &cause)),
    }
}

fn unreadable(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    let remedy = "The path is on the database server, and the server's user must be able to read it.";
    Error::new(&path.to_string_lossy(), format!("could not be read: {cause}"), remedy)
}

fn is_authored(path: &str) -> bool {
    !path.split('/').any(is_litter) && !DERIVED.contains(&path.split('/').next().unwrap_or(path))
}

fn normalize(path: &str) -> Result<String> {
    let parts: Vec<_> = path.split(['/', '\\']).filter(|part| !["", "."].contains(part)).collect();
    if path.starts_with(['/', '\\']) || parts.is_empty() || parts.contains(&"..") || path.contains(char::is_control) {
        let remedy = "Use a path relative to the nest, such as abis/token.json.";
        return Err(Error::new(&path.escape_debug().to_string(), "is not a path inside the nest", remedy));
    }
    Ok(parts.join("/"))
}

/// A text file of a package.
#[derive(Clone, Debug)]
pub struct Text {
    pub path: String,
    pub content: String,
}

impl Text {
    pub fn decode(path: &str, bytes: &[u8]) -> Result<Self> {
        let (content, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        let text = Self { path: path.to_owned(), content: content.into_owned() };
        match text.content.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
            Some(at) => Err(text.error(at..at, "is not UTF-8 text", "Save the file as UTF-8.")),
            None => Ok(text),
        }
    }

    /// An error at a range of bytes in this file.
    pub fn error(&self, at: Range<usize>, problem: impl Into<String>, remedy: impl Into<String>) -> Error {
        let line = 1 + self.content.bytes().take(at.start).filter(|&byte| byte == b'\n').count();
        Error { line: Some(line), ..Error::new(&self.path, problem, remedy) }
    }

    pub fn toml<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.content).map_err(|e| {
            self.error(e.span().unwrap_or(0..0), e.message(), "Correct the file; docs/nests.md lists its keys.")
        })
    }
}
