//! Parses DuckDB's SQL, within limits that bound the time and stack of everything that follows.

use std::any::TypeId;
use std::cell::Cell;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Statement, TableFactor, Visit, Visitor};
use sqlparser::dialect::{Dialect, DuckDbDialect, Precedence};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::{Error, Result};

const MAX_BYTES: usize = 256 << 10;
/// The parser builds a chain of operators in a loop, but the tree is copied and dropped by recursion.
/// Each of its levels takes a word or operator, and only a comma is sure to end the chain.
const MAX_CHAIN: usize = 2_000;
/// Set operators and array types also nest without the parser's recursion, and no visitor sees them.
/// So do the queries of a `WITH`, and Postgres cannot be cancelled while it plans a long chain of them.
const MAX_LINKS: usize = 250;
const MAX_NESTING: usize = 64;
const MAX_DEPTH: usize = 128;
/// The parser backtracks, so its work is bounded apart from the size of its input.
const STEPS_PER_TOKEN: usize = 16;

/// Each statement, with the line on which it begins.
pub fn statements(sql: &str) -> Result<Vec<(usize, Statement)>> {
    if sql.len() > MAX_BYTES {
        return Err(Error::limit("bytes", MAX_BYTES).at(1));
    }
    if let Some((before, _)) = sql.split_once('\0') {
        let error = Error::new("the SQL has a NUL byte", "Write it as chr(0).");
        return Err(error.at(before.split('\n').count()));
    }
    let mut tokens = Tokenizer::new(&Grammar::default(), sql)
        .tokenize_with_location()
        .map_err(|error| syntax(&error.message).at(error.location.line as usize))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    tokens
        .split(|token| token.token == Token::SemiColon)
        .filter_map(|tokens| Some((line(tokens.first()?), tokens)))
        .map(|(first, tokens)| Ok((first, statement(tokens, first)?)))
        .collect()
}

fn statement(tokens: &[TokenWithSpan], first: usize) -> Result<Statement> {
    screen(tokens)?;
    let grammar = Grammar { steps: Cell::new(tokens.len() * STEPS_PER_TOKEN) };
    let mut parser =
        Parser::new(&grammar).with_recursion_limit(MAX_NESTING).with_tokens_with_locations(tokens.to_vec());
    let statement = parser.parse_statement().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => Error::limit("levels of nesting", MAX_NESTING).at(first),
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
            // The parser gives its position only as part of the message, and not at the end of the input.
            let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((message.as_str(), ""));
            let stated = place.split(',').next().and_then(|number| number.parse().ok());
            syntax(message).at(stated.unwrap_or(tokens.last().map_or(first, line)))
        }
    })?;
    let rest = parser.peek_token();
    if rest.token != Token::EOF {
        return Err(syntax(&format!("Expected: end of statement, found: {}", rest.token)).at(line(&rest)));
    }
    if statement.visit(&mut Depth(0)).is_break() {
        return Err(Error::limit("levels of operators", MAX_DEPTH).at(first));
    }
    Ok(statement)
}

/// Refuses what is too large to parse, and words that the parser would misread or not name.
fn screen(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut chain, mut outer, mut links) = (Chain::default(), Vec::<Chain>::new(), 0);
    for (i, token) in tokens.iter().enumerate() {
        let is_word = |at: usize, among: &[&str]| match tokens.get(at).map(|token| &token.token) {
            Some(Token::Word(word)) => {
                word.quote_style.is_none() && among.iter().any(|known| word.value.eq_ignore_ascii_case(known))
            }
            _ => false,
        };
        links += usize::from(token.token == Token::LBracket || is_word(i, &["union", "except", "intersect", "minus"]));
        links += usize::from(token.token == Token::LParen && is_word(i.wrapping_sub(1), &["as", "materialized"]));
        match token.token {
            Token::LParen | Token::LBracket | Token::LBrace => outer.push(std::mem::take(&mut chain)),
            Token::RParen | Token::RBracket | Token::RBrace => {
                let inner = chain.longest();
                chain = outer.pop().unwrap_or_default();
                (chain.words, chain.inner) = (chain.words + 1, chain.inner.max(inner));
            }
            Token::Comma => chain = Chain { earlier: chain.longest(), ..Chain::default() },
            Token::Number(..) | Token::SingleQuotedString(_) => {}
            _ => chain.words += 1,
        }
        let error = if chain.longest() > MAX_CHAIN {
            Error::limit("words and operators without a comma", MAX_CHAIN)
        } else if links > MAX_LINKS {
            Error::limit("set operators, WITH queries and square brackets in a statement", MAX_LINKS)
        } else if is_word(i, &["asof", "positional"]) && is_word(i + 1, &["join", "left", "inner"]) {
            Error::unsupported(format!("{} JOIN", token.token))
        } else if is_word(i, &["isnull", "pivot", "unpivot"]) {
            Error::unsupported(&token.token)
        } else {
            continue;
        };
        return Err(error.at(line(token)));
    }
    Ok(())
}

/// An upper bound on the depth of the tree within one pair of brackets.
#[derive(Default)]
struct Chain {
    /// Since the last comma.
    words: usize,
    /// The longest within brackets since the last comma.
    inner: usize,
    /// The longest before the last comma.
    earlier: usize,
}

impl Chain {
    fn longest(&self) -> usize {
        self.earlier.max(self.words + self.inner)
    }
}

fn line(token: &TokenWithSpan) -> usize {
    token.span.start.line as usize
}

fn syntax(message: &str) -> Error {
    Error::new(format!("could not parse the SQL: {message:.200}"), "Correct it, or write it in plainer SQL.")
}

/// The library's grammar for DuckDB reads `f(a = 1)` as a named argument and `a -> 'b'` as a lambda,
/// and binds `||` as tightly as `*`. This one does not.
#[derive(Debug, Default)]
struct Grammar {
    steps: Cell<usize>,
}

macro_rules! supports {
    ($($feature:ident)*) => {
        $(fn $feature(&self) -> bool {
            true
        })*
    };
}

impl Dialect for Grammar {
    supports! {
        supports_array_typedef_with_brackets supports_comma_separated_trim supports_cte_materialization
        supports_dictionary_syntax supports_filter_during_aggregation supports_from_first_select
        supports_group_by_expr supports_named_fn_args_with_assignment_operator supports_nested_comments
        supports_notnull_operator supports_numeric_literal_underscores supports_order_by_all
        supports_select_wildcard_exclude supports_select_wildcard_replace supports_trailing_commas
        allow_extract_single_quotes
    }

    fn dialect(&self) -> TypeId {
        TypeId::of::<DuckDbDialect>()
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        DuckDbDialect.is_identifier_start(ch)
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        DuckDbDialect.is_identifier_part(ch)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        (parser.peek_token_ref().token == Token::StringConcat).then(|| Ok(self.prec_value(Precedence::PgOther)))
    }

    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.steps.set(self.steps.get().saturating_sub(1));
        (self.steps.get() == 0).then_some(Err(ParserError::RecursionLimitExceeded))
    }
}

struct Depth(usize);

impl Depth {
    fn enter(&mut self) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn leave(&mut self) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.enter()
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.leave()
    }

    fn pre_visit_table_factor(&mut self, _: &TableFactor) -> ControlFlow<()> {
        self.enter()
    }

    fn post_visit_table_factor(&mut self, _: &TableFactor) -> ControlFlow<()> {
        self.leave()
    }
}
