//! Postgres's trees and lists.

use std::ffi::c_void;
use std::marker::PhantomData;

use pgrx::{pg_guard, pg_sys};

/// A node of a tree that Postgres has handed to a callback, and keeps until that returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node<'t>(*mut pg_sys::Node, PhantomData<&'t ()>);

/// A struct that begins with this tag.
pub trait Tagged {
    const TAG: pg_sys::NodeTag;
}

macro_rules! tagged {
    ($($ty:ident = $tag:ident),* $(,)?) => {$(
        impl Tagged for pg_sys::$ty {
            const TAG: pg_sys::NodeTag = pg_sys::NodeTag::$tag;
        }
    )*};
}

tagged! {
    Aggref = T_Aggref, AlterDatabaseStmt = T_AlterDatabaseStmt, AlterExtensionStmt = T_AlterExtensionStmt,
    AppendRelInfo = T_AppendRelInfo, ArrayExpr = T_ArrayExpr,
    BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest, CallContext = T_CallContext, CaseExpr = T_CaseExpr,
    CaseTestExpr = T_CaseTestExpr, CaseWhen = T_CaseWhen, CoalesceExpr = T_CoalesceExpr, CollateExpr = T_CollateExpr,
    CommonTableExpr = T_CommonTableExpr, Const = T_Const, CreatedbStmt = T_CreatedbStmt, DefElem = T_DefElem,
    DropdbStmt = T_DropdbStmt, EquivalenceMember = T_EquivalenceMember, FuncExpr = T_FuncExpr, MinMaxExpr = T_MinMaxExpr,
    NullTest = T_NullTest, OpExpr = T_OpExpr, Param = T_Param, PathKey = T_PathKey, Query = T_Query,
    RangeTblEntry = T_RangeTblEntry, RangeTblRef = T_RangeTblRef, RawStmt = T_RawStmt, RelabelType = T_RelabelType,
    RenameStmt = T_RenameStmt, RestrictInfo = T_RestrictInfo, RowCompareExpr = T_RowCompareExpr,
    SQLValueFunction = T_SQLValueFunction, ScalarArrayOpExpr = T_ScalarArrayOpExpr,
    SetOperationStmt = T_SetOperationStmt, SortGroupClause = T_SortGroupClause, SubLink = T_SubLink, SubPlan = T_SubPlan,
    CoerceViaIO = T_CoerceViaIO, FromExpr = T_FromExpr, JoinExpr = T_JoinExpr,
    RangeTblFunction = T_RangeTblFunction, SelectStmt = T_SelectStmt, TargetEntry = T_TargetEntry, Var = T_Var, ViewStmt = T_ViewStmt, WindowFunc = T_WindowFunc,
}

impl<'t> Node<'t> {
    /// # Safety
    /// `pointer` is null, or a node that stays valid, with all below it, for `'t`.
    pub unsafe fn new<T>(pointer: *mut T) -> Option<Self> {
        (!pointer.is_null()).then_some(Self(pointer.cast(), PhantomData))
    }

    pub fn raw<T>(self) -> *mut T {
        self.0.cast()
    }

    pub fn tag(self) -> pg_sys::NodeTag {
        // SAFETY: every node begins with its tag.
        unsafe { (*self.0).type_ }
    }

    pub fn cast<T: Tagged>(self) -> Option<&'t T> {
        // SAFETY: the tag says which struct it is.
        (self.tag() == T::TAG).then(|| unsafe { &*self.raw() })
    }

    /// `OpExpr`, `DistinctExpr` and `NullIfExpr` are one struct.
    pub fn operator(self) -> Option<&'t pg_sys::OpExpr> {
        use pg_sys::NodeTag::{T_DistinctExpr, T_NullIfExpr, T_OpExpr};
        // SAFETY: the tag says which struct it is.
        matches!(self.tag(), T_OpExpr | T_DistinctExpr | T_NullIfExpr).then(|| unsafe { &*self.raw() })
    }

    pub fn is_null_constant(self) -> bool {
        self.cast::<pg_sys::Const>().is_some_and(|constant| constant.constisnull)
    }

    /// The type of an expression.
    pub fn ty(self) -> pg_sys::Oid {
        // SAFETY: Postgres raises an error for a node that is no expression.
        unsafe { pg_sys::exprType(self.0) }
    }

    pub fn equals(self, other: Node<'_>) -> bool {
        // SAFETY: both are nodes.
        unsafe { pg_sys::equal(self.0.cast(), other.0.cast()) }
    }

    /// Calls `visit` for each node directly below this one. Those of a query include its range
    /// table entries, and the queries in them.
    pub fn children(self, mut visit: impl FnMut(Node<'t>)) {
        #[pg_guard]
        unsafe extern "C-unwind" fn call(node: *mut pg_sys::Node, visit: *mut c_void) -> bool {
            // SAFETY: `visit` is the closure below, and the walker passes nodes of the same tree.
            unsafe { Node::new(node).map(&mut **visit.cast::<&mut dyn FnMut(Node<'_>)>()) };
            false
        }
        let mut visit: &mut dyn FnMut(Node<'t>) = &mut visit;
        let context = (&raw mut visit).cast();
        // SAFETY: each walker gets the kind of node that it expects.
        unsafe {
            pg_sys::check_stack_depth();
            match self.tag() {
                pg_sys::NodeTag::T_Query => {
                    let flags = pg_sys::QTW_EXAMINE_RTES_BEFORE | pg_sys::QTW_IGNORE_JOINALIASES;
                    pg_sys::query_tree_walker(self.raw(), Some(call), context, flags as i32)
                }
                pg_sys::NodeTag::T_RangeTblEntry => false,
                _ => pg_sys::expression_tree_walker(self.0, Some(call), context),
            };
        }
    }

    /// Calls `visit` for this node and every node below it.
    pub fn walk(self, visit: &mut dyn FnMut(Node<'t>)) {
        visit(self);
        self.children(|child| child.walk(visit));
    }

    pub fn any(self, test: impl Fn(Node<'t>) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |node| found |= test(node));
        found
    }

    pub fn copy(self) -> Self {
        // SAFETY: the copy is made in the current memory context, which outlives the callback.
        Self(unsafe { pg_sys::copyObjectImpl(self.0.cast()) }.cast(), PhantomData)
    }

    /// A copy of an expression in which `replace` may put another node for each.
    pub fn rewrite(self, mut replace: &mut dyn FnMut(Node<'t>) -> Option<Node<'t>>) -> Self {
        #[pg_guard]
        unsafe extern "C-unwind" fn call(node: *mut pg_sys::Node, replace: *mut c_void) -> *mut pg_sys::Node {
            // SAFETY: `replace` is the closure below, and the mutator passes nodes of the same tree.
            unsafe {
                Node::new(node).map_or(node, |node| {
                    node.rewrite(*replace.cast::<&mut dyn FnMut(Node<'_>) -> Option<Node<'_>>>()).0
                })
            }
        }
        replace(self).unwrap_or_else(|| {
            // SAFETY: as above.
            Self(unsafe { pg_sys::expression_tree_mutator(self.0, Some(call), (&raw mut replace).cast()) }, PhantomData)
        })
    }
}

/// The node in a field of a node.
pub fn child<'t, T>(field: &'t *mut T) -> Option<Node<'t>> {
    // SAFETY: a node's children live as long as it does.
    unsafe { Node::new(*field) }
}

/// The nodes in a field that is a list of them.
pub fn items<'t>(field: &'t *mut pg_sys::List) -> Vec<Node<'t>> {
    // SAFETY: a list has `length` cells, and lives as long as the node that holds it.
    unsafe {
        let Some(list) = field.as_ref() else { return Vec::new() };
        assert!(list.type_ == pg_sys::NodeTag::T_List);
        (0..list.length as usize).filter_map(|i| Node::new((*list.elements.add(i)).ptr_value)).collect()
    }
}

pub fn items_of<T: Tagged>(field: &*mut pg_sys::List) -> Vec<&T> {
    items(field).into_iter().filter_map(Node::cast).collect()
}

/// The node at a position, counted from 1, in a list that may have null items.
pub fn nth(field: &*mut pg_sys::List, position: usize) -> Option<Node<'_>> {
    // SAFETY: the position is checked against the list's length.
    unsafe {
        let list = field.as_ref().filter(|list| (1..=list.length as usize).contains(&position))?;
        Node::new((*list.elements.add(position - 1)).ptr_value)
    }
}

pub fn list<'t>(nodes: impl IntoIterator<Item = Node<'t>>) -> *mut pg_sys::List {
    // SAFETY: `lappend` takes a null list for an empty one.
    nodes.into_iter().fold(std::ptr::null_mut(), |list, node| unsafe { pg_sys::lappend(list, node.raw()) })
}

pub fn is_builtin(oid: pg_sys::Oid) -> bool {
    oid.to_u32() < pg_sys::FirstUnpinnedObjectId
}

pub fn function_name(function: pg_sys::Oid) -> String {
    // SAFETY: the result is null or a C string.
    unsafe { super::string(pg_sys::get_func_name(function)) }
}

pub fn operator_name(operator: pg_sys::Oid) -> String {
    // SAFETY: the result is null or a C string.
    unsafe { super::string(pg_sys::get_opname(operator)) }
}

/// Runs `work` and then frees all that Postgres allocated for it.
pub fn scratch<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the context is a child of the current one, so an error frees it too. The sizes are
    // those for which Postgres recycles contexts.
    unsafe {
        let outer = pg_sys::CurrentMemoryContext;
        let context = pg_sys::AllocSetContextCreateInternal(outer, c"nuthatch".as_ptr(), 0, 8 << 10, 8 << 20);
        pg_sys::CurrentMemoryContext = context;
        let result = work();
        pg_sys::CurrentMemoryContext = outer;
        pg_sys::MemoryContextDelete(context);
        result
    }
}
