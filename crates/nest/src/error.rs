//! What is wrong with a package: the file, the place and the remedy.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("{file}{}: {problem}", line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct Error {
    pub file: String,
    pub line: Option<usize>,
    pub problem: String,
    pub remedy: String,
    /// The package is valid, but asks for something that this version does not do.
    pub unsupported: bool,
}

impl Error {
    pub fn new(file: &str, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line: None, problem: problem.into(), remedy: remedy.into(), unsupported: false }
    }

    pub fn unsupported(self) -> Self {
        Self { unsupported: true, ..self }
    }
}
