//! The recipes whose rows take more than logs: their inputs, identities and columns.

use std::sync::Arc;

use alloy_dyn_abi::{DynSolType, DynSolValue};
use alloy_primitives::Address;
use nuthatch_model::{Block, Field, Identity, Layout, Timestamps, Type};

use crate::abi::canonical;
use crate::names::Names;
use crate::{Emitter, Feed, Function, Param, Recipe};

#[derive(Debug)]
pub enum Derived {
    Calls(Calls),
    /// Every block from one on.
    Blocks {
        start: Block,
    },
    /// The blocks in which some event tables have rows.
    L1Blocks(Vec<Arc<Feed>>),
    /// The transactions that decode as a function.
    Transactions(Callee),
    /// The other transactions to some contracts; with `selectors`, only those that have one of them.
    RawTransactions {
        contracts: Vec<Emitter>,
        selectors: Vec<[u8; 4]>,
        decoded: Vec<Callee>,
    },
    /// What a component with no capability makes of some event tables.
    Handled {
        component: Component,
        inputs: Vec<Arc<Feed>>,
    },
}

#[derive(Debug)]
pub struct Calls {
    pub chain_id: i64,
    pub start: Block,
    pub trigger: Trigger,
    pub outputs: Vec<Param>,
}

#[derive(Debug)]
pub enum Trigger {
    /// One call at each block that is divisible by `blocks`.
    Every { blocks: Block, contract: Address, calldata: Vec<u8> },
    /// One call for each row of an event table, at its block.
    Rows { source: Arc<Feed>, contract: Argument, selector: [u8; 4], args: Vec<Argument> },
}

#[derive(Debug)]
pub enum Argument {
    Literal(DynSolValue),
    /// A field of the source row, by position. `keys` are those of a tuple that is shown as an object.
    Field {
        field: usize,
        ty: DynSolType,
        keys: Option<Vec<String>>,
    },
}

/// A function of some contracts.
#[derive(Clone, Debug)]
pub struct Callee {
    pub contracts: Vec<Emitter>,
    pub function: Function,
}

/// A handler's WebAssembly, and the columns that it is declared to produce.
#[derive(Clone, Debug)]
pub struct Component {
    pub bytes: Arc<[u8]>,
    /// All are nullable, and their arrays count from 0.
    pub output: Vec<Field>,
}

impl Feed {
    pub fn makes_calls(&self) -> bool {
        matches!(self.recipe, Recipe::Derived(Derived::Calls(_)))
    }
}

impl Derived {
    /// The event tables that its rows follow from.
    pub fn inputs(&self) -> &[Arc<Feed>] {
        match self {
            Self::Calls(Calls { trigger: Trigger::Rows { source, .. }, .. }) => std::slice::from_ref(source),
            Self::L1Blocks(inputs) | Self::Handled { inputs, .. } => inputs.as_slice(),
            _ => &[],
        }
    }

    pub(crate) fn start(&self) -> Option<Block> {
        let of_inputs = self.inputs().iter().map(|input| input.start()).min();
        match self {
            Self::Calls(calls) => Some(calls.start.max(of_inputs.unwrap_or(0))),
            Self::Blocks { start } => Some(*start),
            Self::Transactions(Callee { contracts, .. }) | Self::RawTransactions { contracts, .. } => {
                contracts.iter().map(|contract| contract.start).min()
            }
            Self::L1Blocks(_) | Self::Handled { .. } => of_inputs,
        }
    }

    /// All that decides its rows but the names of its columns, which [`Feed`] adds.
    pub(crate) fn identity(&self) -> [u8; 32] {
        match self {
            Self::Calls(calls) => calls.identity(),
            Self::Blocks { start } => Identity::new("blocks").number(*start).finish(),
            Self::L1Blocks(inputs) => Identity::new("l1 blocks").set(inputs.iter().map(|input| input.id.0)).finish(),
            Self::Transactions(callee) => callee.identity(),
            Self::RawTransactions { contracts, selectors, decoded } => Identity::new("raw transactions")
                .set(contracts.iter().map(Emitter::identity))
                .set(selectors.iter().map(|selector| Identity::new("selector").bytes(selector).finish()))
                .set(decoded.iter().map(Callee::identity))
                .finish(),
            Self::Handled { component, inputs } => {
                let types = crate::identity::encode_output_types(&component.output);
                let inputs: Vec<u8> = inputs.iter().flat_map(|input| input.id.0).collect();
                Identity::new("handler").bytes(&component.bytes).bytes(inputs).bytes(types).finish()
            }
        }
    }

    pub(crate) fn layout(&self, timestamps: Timestamps) -> Layout {
        let (mut layout, mut names) = (Layout::synthetic(timestamps), Names::of_columns());
        let (address, hash) = (Type::Fixed(20), Type::Fixed(32));
        match self {
            Self::Calls(calls) => {
                layout.push(&names.take("calldata"), Type::Bytes);
                layout.push_nullable(&names.take("result"), Type::Bytes);
                layout.push(&names.take("reverted"), Type::Bool);
                layout.push(&names.take("content_address"), hash);
                for output in &calls.outputs {
                    layout.push_nullable(&names.take(&output.name), output.column_type());
                }
            }
            Self::Blocks { .. } => {
                layout.push("parent_hash", hash);
                layout.push("miner", address);
                layout.push("gas_used", Type::Bigint);
                layout.push("gas_limit", Type::Numeric);
                layout.push("base_fee_per_gas", Type::Numeric);
                layout.push("size", Type::Bigint);
                layout.push("transaction_count", Type::Integer);
                layout.push("l1_block_number", Type::Bigint);
            }
            Self::L1Blocks(_) => layout.push("l1_block_number", Type::Bigint),
            Self::Transactions(callee) => {
                for input in &callee.function.inputs {
                    layout.push(&names.take(&input.name), input.column_type());
                }
                layout.push_nullable(&names.take("tx_from"), address);
            }
            Self::RawTransactions { .. } => {
                layout.push("selector", Type::Bytes);
                layout.push("input", Type::Bytes);
                layout.push_nullable("tx_from", address);
            }
            Self::Handled { component, .. } => return component.layout(timestamps),
        }
        layout
    }
}

impl Calls {
    fn identity(&self) -> [u8; 32] {
        let mut id = Identity::new("calls");
        id.number(self.start).bytes(shape(&self.outputs));
        match &self.trigger {
            Trigger::Every { blocks, contract, calldata } => {
                id.bytes("every").number(*blocks).bytes(contract).bytes(calldata);
            }
            Trigger::Rows { source, contract, selector, args } => {
                id.bytes("rows").bytes(source.id.0).bytes(selector).number(args.len() as i64);
                for argument in std::iter::once(contract).chain(args) {
                    match argument {
                        Argument::Literal(value) => id.bytes("literal").bytes(value.abi_encode()),
                        Argument::Field { field, .. } => id.bytes("field").number(*field as i64),
                    };
                }
            }
        }
        id.finish()
    }
}

impl Callee {
    fn identity(&self) -> [u8; 32] {
        Identity::new("callee")
            .set(self.contracts.iter().map(Emitter::identity))
            .bytes(self.function.selector)
            .bytes(shape(&self.function.inputs))
            .finish()
    }
}

impl Component {
    /// The implicit columns of the input row that an output row names, then the declared ones.
    pub(crate) fn layout(&self, timestamps: Timestamps) -> Layout {
        let mut layout = Layout::event(timestamps);
        self.output.iter().for_each(|field| layout.push_nullable(&field.name, field.ty));
        layout
    }
}

/// What decides whether some bytes decode as these parameters, and to which values.
fn shape(params: &[Param]) -> [u8; 32] {
    let mut id = Identity::new("params");
    for param in params {
        id.bytes(canonical(&param.ty)).bytes(param.keys.as_ref().map(|keys| keys.join(",")).unwrap_or_default());
    }
    id.finish()
}
