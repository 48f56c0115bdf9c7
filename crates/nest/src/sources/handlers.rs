//! `[[handlers]]`: WebAssembly components over event tables.
//!
//! One with no capability is a function of its inputs, so its table is a feed. Any other is not.

use alloy_dyn_abi::DynSolType;
use nuthatch_model::{Layout, Type};
use serde::Deserialize;
use toml::Spanned;

use super::{Builder, Input, is_word};
use crate::{Component, Derived, Param, Result};

const MAX_INPUTS: usize = 64;

#[derive(Deserialize)]
pub(super) struct Section {
    name: Spanned<String>,
    component: Spanned<String>,
    inputs: Vec<Spanned<String>>,
    columns: Vec<Column>,
    #[serde(default)]
    capabilities: Wishes,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Column {
    name: Spanned<String>,
    #[serde(rename = "type")]
    ty: Spanned<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Wishes {
    http: Vec<Spanned<String>>,
    key_value: bool,
    folder: Option<Spanned<String>>,
}

/// A handler that has a capability. Its rows are annotations, which are never sealed.
#[derive(Clone, Debug)]
pub struct Annotator {
    /// The name of its table.
    pub name: String,
    pub component: Component,
    pub inputs: Vec<Input>,
    /// The implicit columns of an event, then the component's output.
    pub layout: Layout,
    pub capabilities: Capabilities,
}

/// What a nest asks for. Only an operator can grant it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Host names in lower case, each with or without a port.
    pub http: Vec<String>,
    pub key_value: bool,
    /// A name that the operator maps to a folder.
    pub folder: Option<String>,
}

impl Builder<'_> {
    /// Adds the tables of the pure handlers, and returns the others.
    pub(super) fn handlers(&mut self, sections: &[Section]) -> Result<Vec<Annotator>> {
        let mut annotators = Vec::new();
        for section in sections {
            let name = self.reserve(&section.name)?;
            let (component, inputs) = (self.component(section)?, self.inputs(section)?);
            let capabilities = self.capabilities(&section.capabilities)?;
            if capabilities == Capabilities::default() {
                let comment = format!("Rows of the handler {}", section.component.get_ref());
                let inputs = inputs.into_iter().map(|input| input.feed).collect();
                self.add(name, comment, Derived::Handled { component, inputs });
            } else {
                let layout = component.layout(self.manifest.timestamps);
                annotators.push(Annotator { name, component, inputs, layout, capabilities });
            }
        }
        Ok(annotators)
    }

    fn component(&self, section: &Section) -> Result<Component> {
        let (manifest, wanted) = (self.manifest, section.component.get_ref().trim_start_matches("./"));
        let Some((_, bytes)) = self.package.files().find(|(path, _)| *path == wanted) else {
            let remedy = "Add the component, or correct the path.";
            return Err(manifest.error(&section.component, "is not a file of the nest", remedy));
        };
        let declared: Vec<_> = section.columns.iter().map(|column| &column.name).collect();
        let mut output = Layout::default();
        for (column, name) in section.columns.iter().zip(self.columns(&section.name, &declared, &[])?) {
            let remedy = "Use address, bool, string, bytes, bytesN, uintN, intN or json.";
            let unknown = || manifest.error(&column.ty, "is not a type of column", remedy);
            output.push_nullable(&name, column_type(column.ty.get_ref()).ok_or_else(unknown)?);
        }
        Ok(Component { bytes: bytes.into(), output: output.fields })
    }

    fn inputs(&self, section: &Section) -> Result<Vec<Input>> {
        if !(1..=MAX_INPUTS).contains(&section.inputs.len()) {
            let problem = format!("needs 1 to {MAX_INPUTS} inputs");
            return Err(self.manifest.error(&section.name, problem, "List the event tables that it reads."));
        }
        let mut inputs: Vec<Input> = Vec::new();
        for name in &section.inputs {
            let input = self.event_table(name)?;
            if inputs.iter().any(|other| other.table == input.table) {
                return Err(self.manifest.error(name, "is an input twice", "Remove one of the two."));
            }
            inputs.push(input);
        }
        Ok(inputs)
    }

    fn capabilities(&self, wishes: &Wishes) -> Result<Capabilities> {
        if let Some(host) = wishes.http.iter().find(|host| !is_host(host.get_ref())) {
            let remedy = "Give a name such as api.example.com, with no scheme, path or wildcard.";
            return Err(self.manifest.error(host, "is not a host name", remedy));
        }
        if let Some(folder) = wishes.folder.as_ref().filter(|folder| !is_word(folder.get_ref(), "_-")) {
            let remedy = "Use letters, digits, _ and -. The operator says which folder the name stands for.";
            return Err(self.manifest.error(folder, "cannot name a folder", remedy));
        }
        Ok(Capabilities {
            http: wishes.http.iter().map(|host| host.get_ref().to_ascii_lowercase()).collect(),
            key_value: wishes.key_value,
            folder: wishes.folder.as_ref().map(|folder| folder.get_ref().clone()),
        })
    }
}

/// The type that an event's parameter of this Solidity type would have.
fn column_type(written: &str) -> Option<Type> {
    match written {
        "json" => Some(Type::Json),
        _ if written == "function" || !is_word(written, "") => None,
        _ => {
            let ty = DynSolType::parse(written).ok()?;
            Some(Param { name: String::new(), ty, indexed: false, keys: None }.column_type())
        }
    }
}

fn is_host(text: &str) -> bool {
    let (name, port) = text.split_once(':').unwrap_or((text, "0"));
    name.split('.').all(|label| is_word(label, "-_")) && port.parse::<u16>().is_ok()
}
