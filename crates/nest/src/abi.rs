//! Reads the events and functions of an ABI file: a bare array, an artifact with an `abi` key, or signatures.
//!
//! Deployed ABIs hold entries that no strict parser accepts, so all that are not asked for are passed over.

use alloy_dyn_abi::DynSolType;
use alloy_primitives::{B256, keccak256};
use nuthatch_model::Type;
use serde_json::Value;

use crate::{Error, Result, Text};

const MAX_PARAMS: usize = 500;
const MAX_DEPTH: usize = 32;
const MAX_TYPE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: String,
    pub topic0: B256,
    pub params: Vec<Param>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    /// As in the ABI, or `arg` and its position where the ABI has none.
    pub name: String,
    pub ty: DynSolType,
    pub indexed: bool,
    /// The keys of a tuple that is shown as an object.
    pub keys: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    pub name: String,
    pub selector: [u8; 4],
    pub inputs: Vec<Param>,
}

impl Function {
    fn new(name: &str, inputs: &[Value]) -> Parsed<Self> {
        let (name, inputs) = (identifier(name)?.to_owned(), plain_params("arg", inputs)?);
        let hash = keccak256(signature(&name, &inputs));
        Ok(Self { name, selector: [hash[0], hash[1], hash[2], hash[3]], inputs })
    }

    /// Reads `f(inputs)`, `f(inputs)(outputs)` or Solidity's own form, and gives the outputs too.
    pub(crate) fn parse(text: &str) -> Parsed<(Self, Vec<Param>)> {
        let text = text.trim().trim_end_matches(';');
        let (name, inputs, rest) = declared_head(text.strip_prefix("function ").unwrap_or(text))?;
        let (modifiers, outputs, rest) = if rest.contains('(') { declared_head(rest)? } else { (rest, Vec::new(), "") };
        let known = ["external", "public", "view", "pure", "payable", "returns"];
        match modifiers.split_whitespace().find(|word| !known.contains(word)).or(rest.split_whitespace().next()) {
            Some(other) => Err(format!("{other:?} follows the parameters")),
            None => Ok((Self::new(name, &inputs)?, plain_params("out", &outputs)?)),
        }
    }

    /// The form that is hashed to the selector.
    pub fn signature(&self) -> String {
        signature(&self.name, &self.inputs)
    }
}

impl Event {
    /// The form that is hashed to topic0.
    pub fn signature(&self) -> String {
        signature(&self.name, &self.params)
    }

    /// The form that a reader expects, with names and `indexed`.
    pub fn declaration(&self) -> String {
        let declare = |p: &Param| format!("{}{} {}", canonical(&p.ty), if p.indexed { " indexed" } else { "" }, p.name);
        format!("{}({})", self.name, self.params.iter().map(declare).collect::<Vec<_>>().join(", "))
    }
}

impl Param {
    /// The width of an integer.
    pub fn bits(&self) -> Option<usize> {
        if let DynSolType::Int(bits) | DynSolType::Uint(bits) = self.ty { Some(bits) } else { None }
    }

    /// An indexed value that is more than a word reaches the log only as its hash.
    pub fn is_hashed(&self) -> bool {
        use DynSolType::{Array, Bytes, FixedArray, String, Tuple};
        self.indexed && matches!(self.ty, Bytes | String | Array(_) | FixedArray(..) | Tuple(_))
    }

    pub fn column_type(&self) -> Type {
        match self.ty {
            _ if self.is_hashed() => Type::Fixed(32),
            DynSolType::Bool => Type::Bool,
            DynSolType::Uint(..32) | DynSolType::Int(..=32) => Type::Integer,
            DynSolType::Uint(..64) | DynSolType::Int(..=64) => Type::Bigint,
            DynSolType::Uint(_) | DynSolType::Int(_) => Type::Numeric,
            DynSolType::Address => Type::Fixed(20),
            DynSolType::Function => Type::Fixed(24),
            DynSolType::FixedBytes(width) => Type::Fixed(width as u8),
            DynSolType::Bytes => Type::Bytes,
            DynSolType::String => Type::Text,
            _ => Type::Json,
        }
    }
}

fn entries(file: &Text) -> Result<Vec<Value>> {
    let shape = "An ABI is a JSON array, or a Hardhat or Foundry artifact with an \"abi\" key.";
    let mut document: Value = serde_json::from_str(&file.content)
        .map_err(|e| Error { line: Some(e.line()), ..Error::new(&file.path, format!("is not JSON: {e}"), shape) })?;
    if let Some(abi) = document.get_mut("abi") {
        document = abi.take();
    }
    match document {
        Value::Array(entries) => Ok(entries),
        _ => Err(Error::new(&file.path, "holds no ABI", shape)),
    }
}

/// The functions of the file. One that cannot be read is left out, so calls to it count as undecodable.
pub(crate) fn functions(file: &Text) -> Result<Vec<Function>> {
    let read = |entry: &Value| match entry {
        Value::String(line) if line.trim().starts_with("function ") => Function::parse(line).ok().map(|both| both.0),
        _ if entry["type"].as_str().is_none_or(|kind| kind.eq_ignore_ascii_case("function")) => {
            let inputs = entry["inputs"].as_array().map(Vec::as_slice).unwrap_or_default();
            Function::new(entry["name"].as_str()?, inputs).ok()
        }
        _ => None,
    };
    Ok(entries(file)?.iter().filter_map(read).collect())
}

/// The events of the file that have a topic0, each once.
pub(crate) fn events(file: &Text) -> Result<Vec<Event>> {
    let entries = entries(file)?;
    let mut events = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for (i, entry) in entries.iter().enumerate() {
        let event = event(entry).map_err(|cause| {
            let name = entry["name"].as_str().map(|name| format!(" ({name:?})")).unwrap_or_default();
            let problem = format!("entry {}{name} is not a valid event: {cause}", i + 1);
            Error::new(&file.path, problem, "Correct the entry, or remove it if the event is not needed.")
        })?;
        // A merged ABI repeats an event, at times with other names for its parameters.
        let shape = |event: &Event| (event.topic0, event.params.iter().map(|p| p.indexed).collect::<Vec<_>>());
        events.extend(event.filter(|event| seen.insert(shape(event))));
    }
    Ok(events)
}

type Parsed<T> = std::result::Result<T, String>;

fn event(entry: &Value) -> Parsed<Option<Event>> {
    let (name, inputs, anonymous) = match entry {
        Value::String(line) => {
            let Some(declaration) = line.trim().strip_prefix("event ") else {
                let kinds = ["function", "constructor", "error", "fallback", "receive"];
                let other = kinds.iter().any(|kind| line.trim().starts_with(kind));
                return if other { Ok(None) } else { Err("a signature begins with \"event\"".into()) };
            };
            from_declaration(declaration.trim().trim_end_matches(';'))?
        }
        _ if entry["type"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("event")) => {
            let name = entry["name"].as_str().ok_or("it has no name")?;
            (name, entry["inputs"].as_array().cloned().unwrap_or_default(), entry["anonymous"] == true)
        }
        _ => return Ok(None),
    };
    if anonymous {
        return Ok(None);
    }
    let params = params("arg", &inputs)?;
    if params.iter().filter(|param| param.indexed).count() > 3 {
        return Err("it has more than three indexed parameters".into());
    }
    let mut event = Event { name: identifier(name)?.to_owned(), topic0: B256::ZERO, params };
    event.topic0 = keccak256(event.signature());
    Ok(Some(event))
}

/// One that has no name is called `stem` and its position.
fn params(stem: &str, inputs: &[Value]) -> Parsed<Vec<Param>> {
    if inputs.len() > MAX_PARAMS {
        return Err(format!("it has more than {MAX_PARAMS} parameters"));
    }
    inputs.iter().enumerate().map(|(i, input)| param(stem, i, input)).collect()
}

/// Only an event has topics, whatever an ABI says of a function's parameters.
fn plain_params(stem: &str, inputs: &[Value]) -> Parsed<Vec<Param>> {
    Ok(params(stem, inputs)?.into_iter().map(|param| Param { indexed: false, ..param }).collect())
}

fn param(stem: &str, position: usize, input: &Value) -> Parsed<Param> {
    let name = |input: &Value| input["name"].as_str().filter(|name| !name.is_empty()).map(str::to_owned);
    let ty = type_of(input, 0)?;
    let members = input["components"].as_array().filter(|_| matches!(ty, DynSolType::Tuple(_)));
    let keys: Option<Vec<String>> = members.and_then(|members| members.iter().map(name).collect());
    let keys = keys.filter(|keys| keys.iter().collect::<std::collections::HashSet<_>>().len() == keys.len());
    let name = name(input).unwrap_or_else(|| format!("{stem}{position}"));
    keys.iter().flatten().chain([&name]).try_for_each(|name| identifier(name).map(drop))?;
    Ok(Param { name, ty, indexed: input["indexed"] == true, keys })
}

fn type_of(input: &Value, depth: usize) -> Parsed<DynSolType> {
    let written = input["type"].as_str().ok_or("a parameter has no type")?.trim();
    let (base, dimensions) = written.split_at(written.find('[').unwrap_or(written.len()));
    let depth = depth + 1 + dimensions.matches('[').count();
    if depth > MAX_DEPTH {
        return Err(format!("a type nests deeper than {MAX_DEPTH} levels"));
    }
    let unknown = || format!("{written:?} is not a Solidity type");
    let mut ty = match (base, input["components"].as_array()) {
        ("tuple", Some(members)) if !members.is_empty() => {
            DynSolType::Tuple(members.iter().map(|member| type_of(member, depth)).collect::<Parsed<_>>()?)
        }
        _ if base.contains('(') => return Err(unknown()),
        _ => DynSolType::parse(base).map_err(|_| unknown())?,
    };
    for dimension in dimensions.split_terminator(']') {
        ty = match dimension.strip_prefix('[').ok_or_else(unknown)? {
            "" => DynSolType::Array(Box::new(ty)),
            length => {
                let length = length.parse::<std::num::NonZeroU32>().map_err(|_| unknown())?;
                DynSolType::FixedArray(Box::new(ty), length.get() as usize)
            }
        };
    }
    Ok(ty)
}

/// Rewrites `Name(type indexed name, ...)` as JSON inputs. Alloy's parser drops the names of a
/// tuple's members, which decide how the tuple is shown.
fn from_declaration(text: &str) -> Parsed<(&str, Vec<Value>, bool)> {
    let (name, inputs, rest) = declared_head(text)?;
    match rest.trim() {
        modifier @ ("" | "anonymous") => Ok((name, inputs, !modifier.is_empty())),
        other => Err(format!("{other:?} follows the parameters")),
    }
}

/// What precedes the first list of parameters, the list, and what follows it.
fn declared_head(text: &str) -> Parsed<(&str, Vec<Value>, &str)> {
    if text.len() > MAX_TYPE_BYTES {
        return Err(format!("it is longer than {MAX_TYPE_BYTES} bytes"));
    }
    let (name, mut rest) = text.split_once('(').ok_or("it has no parameter list")?;
    let inputs = declared_list(&mut rest, 0)?;
    Ok((name.trim(), inputs, rest))
}

/// Reads parameters up to and including the `)` that closes them.
fn declared_list(rest: &mut &str, depth: usize) -> Parsed<Vec<Value>> {
    if depth > MAX_DEPTH {
        return Err(format!("a type nests deeper than {MAX_DEPTH} levels"));
    }
    let mut inputs = Vec::new();
    loop {
        *rest = rest.trim_start();
        let mut input = serde_json::json!({});
        let mut words = String::new();
        if let Some(members) = rest.strip_prefix("tuple(").or(rest.strip_prefix('(')) {
            *rest = members;
            input["components"] = declared_list(rest, depth + 1)?.into();
            words.push_str("tuple");
        }
        let end = rest.find([',', ')']).ok_or("a parenthesis is not closed")?;
        words.push_str(&rest[..end]);
        let closed = rest[end..].starts_with(')');
        *rest = &rest[end + 1..];
        let words: Vec<_> =
            words.split_whitespace().filter(|word| !["payable", "memory", "calldata"].contains(word)).collect();
        let (ty, indexed, name) = match words[..] {
            [] if closed && inputs.is_empty() => return Ok(inputs),
            [ty, "indexed"] => (ty, true, ""),
            [ty, "indexed", name] => (ty, true, name),
            [ty] => (ty, false, ""),
            [ty, name] => (ty, false, name),
            _ => return Err(format!("{:?} is not a parameter", words.join(" "))),
        };
        (input["type"], input["indexed"], input["name"]) = (ty.into(), indexed.into(), name.into());
        inputs.push(input);
        if closed {
            return Ok(inputs);
        }
    }
}

fn identifier(name: &str) -> Parsed<&str> {
    let valid = (1..=256).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_$".contains(c));
    if valid { Ok(name) } else { Err(format!("{name:?} is not a Solidity name")) }
}

fn signature(name: &str, params: &[Param]) -> String {
    let types: Vec<_> = params.iter().map(|param| canonical(&param.ty)).collect();
    format!("{name}({})", types.join(","))
}

/// Alloy writes a tuple of one member with a trailing comma, which a signature does not have.
pub(crate) fn canonical(ty: &DynSolType) -> String {
    ty.sol_type_name().replace(",)", ")")
}
