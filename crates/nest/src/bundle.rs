//! A package as one file: a tar archive that depends on the package alone.

use std::io::Read;

use crate::{Error, Package, Result};

impl Package {
    pub fn to_bundle(&self) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in self.files() {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, path, content).expect("a package's paths are relative");
        }
        archive.into_inner().expect("writing to memory cannot fail")
    }

    pub fn from_bundle(name: &str, bytes: &[u8]) -> Result<Self> {
        let remedy = "A bundle is what nuthatch.export returns, or a tar archive of a nest's files, without compression or links.";
        let unreadable =
            |cause: std::io::Error| Error::new(name, format!("is not a bundle: {:?}", cause.to_string()), remedy);
        let mut files = Vec::new();
        for entry in tar::Archive::new(bytes).entries().map_err(unreadable)? {
            let mut entry = entry.map_err(unreadable)?;
            let (path, mut content) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), Vec::new());
            match entry.header().entry_type() {
                tar::EntryType::Directory | tar::EntryType::XGlobalHeader => {}
                tar::EntryType::Regular
                    if entry.read_to_end(&mut content).map_err(unreadable)? as u64 == entry.size() =>
                {
                    files.push((path, content));
                }
                _ => {
                    return Err(Error::new(
                        name,
                        format!("has {path:?}, which is cut short or is no plain file"),
                        remedy,
                    ));
                }
            }
        }
        Self::from_files(files)
    }
}
