//! `[[calls]]`: reads of contract state, at regular blocks or at each row of an event table.

use alloy_dyn_abi::{DynSolType, DynSolValue};
use alloy_primitives::hex;
use nuthatch_model::{Block, MAX_BLOCK, StateCall, Type};
use serde::Deserialize;
use toml::Spanned;

use super::{Builder, Input, braced};
use crate::abi::canonical;
use crate::{Argument, Calls, Derived, Function, Param, Result, Trigger};

const DEFAULT_EVERY: Block = 1_000;

#[derive(Deserialize)]
pub(super) struct Section {
    name: Spanned<String>,
    contract: Option<Spanned<String>>,
    contract_column: Option<Spanned<String>>,
    calldata: Option<Spanned<String>>,
    signature: Option<Spanned<String>>,
    #[serde(default)]
    args: Vec<Spanned<String>>,
    on: Option<Spanned<String>>,
    every: Option<Spanned<Block>>,
    start: Option<Spanned<Block>>,
}

impl Builder<'_> {
    pub(super) fn calls(&mut self, section: &Section) -> Result<()> {
        let name = self.reserve(&section.name)?;
        let (function, outputs) = self.function(section)?.unzip();
        let what = function.as_ref().map_or_else(|| "a contract".to_owned(), Function::signature);
        let (trigger, start, comment) = match &section.on {
            Some(on) => {
                let source = self.event_table(on)?;
                let comment = format!("Calls to {what} at the rows of {}", source.table);
                (self.on_rows(section, function, source)?, self.manifest.block(section.start.as_ref())?, comment)
            }
            None => {
                let comment = format!("Calls to {what} at regular blocks");
                (self.sampled(section, function)?, self.start(section.start.as_ref())?, comment)
            }
        };
        let calls = Calls { chain_id: self.manifest.chain_id, start, trigger, outputs: outputs.unwrap_or_default() };
        self.add(name, comment, Derived::Calls(calls));
        Ok(())
    }

    /// The signature's function and outputs, once `args` is known to fit it in number.
    fn function(&self, section: &Section) -> Result<Option<(Function, Vec<Param>)>> {
        let Some(signature) = &section.signature else { return Ok(None) };
        let (function, outputs) = Function::parse(signature.get_ref()).map_err(|cause| {
            let remedy = "Write it as in \"balanceOf(address) returns (uint256 balance)\".";
            self.manifest.error(signature, format!("is not a function: {cause}"), remedy)
        })?;
        if function.inputs.len() != section.args.len() {
            let problem = format!("takes {} arguments, and args has {}", function.inputs.len(), section.args.len());
            return Err(self.manifest.error(signature, problem, "Give \"{column}\" or a literal for each input."));
        }
        Ok(Some((function, outputs)))
    }

    fn sampled(&self, section: &Section, function: Option<Function>) -> Result<Trigger> {
        let manifest = self.manifest;
        let mut columns =
            section.contract_column.iter().chain(section.args.iter().filter(|arg| braced(arg.get_ref()).is_some()));
        if let Some(column) = columns.next() {
            return Err(manifest.error(column, "names a column of no table", "Name an event table with on."));
        }
        let calldata = match (&section.calldata, function) {
            (Some(text), None) if section.args.is_empty() => {
                let bytes = hex::decode(text.get_ref().trim()).ok();
                let wrong = || manifest.error(text, "is not calldata", "Give 4 bytes to 128 KB in hex.");
                bytes.filter(|bytes| (4..=StateCall::MAX_BYTES).contains(&bytes.len())).ok_or_else(wrong)?
            }
            (None, Some(function)) => {
                let values =
                    section.args.iter().zip(&function.inputs).map(|(text, input)| self.literal(text, &input.ty));
                let values = DynSolValue::Tuple(values.collect::<Result<_>>()?);
                [function.selector.to_vec(), values.abi_encode_params()].concat()
            }
            _ => {
                let remedy = "Give calldata alone, or a signature and its args.";
                return Err(manifest.error(&section.name, "needs either calldata or a signature", remedy));
            }
        };
        let missing = || manifest.error(&section.name, "has no contract", "Give the address to call as contract.");
        let contract = manifest.address(section.contract.as_ref().ok_or_else(missing)?)?;
        match &section.every {
            Some(every) if !(1..=MAX_BLOCK).contains(every.get_ref()) => {
                Err(manifest.error(every, "is not a number of blocks", "Give every as 1 or more."))
            }
            every => {
                let blocks = every.as_ref().map_or(DEFAULT_EVERY, |every| *every.get_ref());
                Ok(Trigger::Every { blocks, contract, calldata })
            }
        }
    }

    fn on_rows(&self, section: &Section, function: Option<Function>, source: Input) -> Result<Trigger> {
        let manifest = self.manifest;
        if let Some(every) = section.every.as_ref().filter(|every| *every.get_ref() != DEFAULT_EVERY) {
            return Err(manifest.error(every, "has no meaning beside on", "Remove every, or remove on to sample."));
        }
        let (Some(function), None) = (function, &section.calldata) else {
            let remedy = "With on, give a signature and its args, and no calldata.";
            return Err(manifest.error(&section.name, "needs a signature in place of calldata", remedy));
        };
        let contract = match (&section.contract, &section.contract_column) {
            (Some(address), None) => Argument::Literal(DynSolValue::Address(manifest.address(address)?)),
            (None, Some(column)) => self.column(&source, column, &DynSolType::Address)?,
            _ => {
                let remedy = "Give an address as contract, or an address column as contract_column.";
                return Err(manifest.error(&section.name, "needs either contract or contract_column", remedy));
            }
        };
        let args = section.args.iter().zip(&function.inputs).map(|(text, input)| match braced(text.get_ref()) {
            Some(_) => self.column(&source, text, &input.ty),
            None => self.literal(text, &input.ty).map(Argument::Literal),
        });
        let args = args.collect::<Result<_>>()?;
        Ok(Trigger::Rows { source: source.feed, contract, selector: function.selector, args })
    }

    fn column(&self, source: &Input, name: &Spanned<String>, wanted: &DynSolType) -> Result<Argument> {
        let (field, param) = self.field(source, name)?;
        let (ty, keys) = match (param.filter(|param| !param.is_hashed()), source.feed.layout.fields[field].ty) {
            (Some(param), _) => (param.ty.clone(), param.keys.clone()),
            (None, Type::Fixed(20)) => (DynSolType::Address, None),
            (None, Type::Fixed(_)) => (DynSolType::FixedBytes(32), None),
            (None, _) => (DynSolType::Uint(64), None),
        };
        // Every integer is one word. The contract is the judge of one that is out of its range.
        let is_integer = |ty: &DynSolType| matches!(ty, DynSolType::Uint(_) | DynSolType::Int(_));
        if ty == *wanted || (is_integer(&ty) && is_integer(wanted)) {
            return Ok(Argument::Field { field, ty, keys });
        }
        let problem = format!("has type {}, not {}", canonical(&ty), canonical(wanted));
        Err(self.manifest.error(name, problem, "Name another column, or correct the signature."))
    }

    fn literal(&self, text: &Spanned<String>, ty: &DynSolType) -> Result<DynSolValue> {
        if *ty == DynSolType::String {
            return Ok(DynSolValue::String(text.get_ref().clone()));
        }
        ty.coerce_str(text.get_ref()).map_err(|_| {
            let remedy = "Write a value such as 5, true, 0x12ab or [1, 2], or a column as {name}.";
            self.manifest.error(text, format!("is not a value of type {}", canonical(ty)), remedy)
        })
    }
}
