//! CEL expressions over a record. Each field is a variable, and `record` is a map of them all.

use std::sync::{Arc, LazyLock};

pub use cel::Value;
use cel::{
    Context, IdedExpr,
    common::ast::{EntryExpr, Expr},
    parser::Parser,
};

/// The variable for `has(record.x)`, and for fields whose names are not identifiers.
pub const WHOLE_RECORD: &str = "record";
/// With the nesting, it bounds how deep parsing and evaluation recurse.
const LONGEST_TEXT: usize = 2048;
const DEEPEST_NESTING: u16 = 32;
/// The generated parser's frames are large.
const PARSER_STACK_BYTES: usize = 64 << 20;

static STANDARD_LIBRARY: LazyLock<Context<'static, 'static>> = LazyLock::new(Context::default);

#[derive(Clone, Debug)]
pub struct Expression {
    tree: Arc<IdedExpr>,
    variables: Vec<String>,
}

impl Expression {
    /// The error says what is wrong with the text.
    pub fn compile(text: &str) -> Result<Expression, String> {
        if text.len() > LONGEST_TEXT {
            return Err(format!("the expression is longer than {LONGEST_TEXT} bytes"));
        }
        let parse = || {
            Parser::new().max_recursion_depth(DEEPEST_NESTING).parse(text).map_err(|faults| {
                let first =
                    faults.errors.first().map(|first| format!(" at column {}: {}", first.pos.1, first.msg));
                format!("the expression cannot be read{}", first.unwrap_or_default())
            })
        };
        let tree = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
            let outcome =
                thread.map_err(|error| format!("the expression cannot be parsed now: {error}"))?.join();
            outcome.unwrap_or_else(|_| Err("the expression cannot be read".to_owned()))
        })?;
        if loop_depth(&tree) > 1 {
            return Err(
                "the expression nests or chains macros that loop, such as `map` and `exists`".to_owned()
            );
        }
        let variables = tree.references().variables().into_iter().map(str::to_owned).collect();
        Ok(Expression { tree: Arc::new(tree), variables })
    }

    /// `lookup` is asked only for the variables that the expression uses.
    pub fn evaluate(&self, lookup: impl Fn(&str) -> Option<Value>) -> Result<Value, String> {
        let mut scope = STANDARD_LIBRARY.new_inner_scope();
        for name in &self.variables {
            lookup(name).into_iter().for_each(|value| scope.add_variable_from_value(name, value));
        }
        scope.resolve(&self.tree).map_err(|error| match error {
            cel::ExecutionError::UndeclaredReference(name) => {
                format!("there is no field or function `{name}`")
            }
            error => error.to_string(),
        })
    }
}

/// The evaluator has no budget, and loops within or over loops can take exponential time and memory.
fn loop_depth(tree: &IdedExpr) -> u32 {
    let (mut deepest, mut pending) = (0, vec![(tree, 0)]);
    while let Some((node, depth)) = pending.pop() {
        let depth = depth + u32::from(matches!(node.expr, Expr::Comprehension(_)));
        deepest = deepest.max(depth);
        pending.extend(children(&node.expr).into_iter().map(|child| (child, depth)));
    }
    deepest
}

fn children(node: &Expr) -> Vec<&IdedExpr> {
    let entries = match node {
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => return Vec::new(),
        Expr::Call(call) => return call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(each) => return vec![&each.iter_range, &each.loop_cond, &each.loop_step],
        Expr::List(list) => return list.elements.iter().collect(),
        Expr::Select(select) => return vec![&select.operand],
        Expr::Map(map) => &map.entries,
        Expr::Struct(message) => &message.entries,
    };
    let parts = entries.iter().flat_map(|entry| match &entry.expr {
        EntryExpr::StructField(field) => vec![&field.value],
        EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
    });
    parts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_heat(text: &str) -> Result<Value, String> {
        Expression::compile(text)?.evaluate(|name| (name == "heat").then_some(Value::Float(80.5)))
    }

    #[test]
    fn fields_are_variables_and_numbers_compare_across_types() {
        assert_eq!(with_heat("heat > 80 ? 'high' : 'low'"), Ok("high".into()));
        assert_eq!(with_heat("cold > 80"), Err("there is no field or function `cold`".to_owned()));
        assert!(with_heat("heat >").unwrap_err().contains("column 7"));
    }

    #[test]
    fn loops_may_stand_side_by_side_but_not_multiply() {
        assert_eq!(with_heat("[1, 90].exists(x, x > heat) && [1].all(x, x < heat)"), Ok(true.into()));
        for text in [
            "[1].all(x, [1].all(y, true))",
            "['a'].map(x, x + x).map(x, x + x)",
            "[{1: [1].map(x, x)}].all(x, true)",
        ] {
            assert!(with_heat(text).unwrap_err().contains("nests or chains"), "{text}");
        }
    }

    #[test]
    fn no_text_overflows_the_stack() {
        for text in ["(".repeat(2000), "[".repeat(2000), "!".repeat(2000), "a?b:".repeat(500), String::new()]
        {
            assert!(with_heat(&text).is_err());
        }
        for chain in ["+1", ".a", "[0]", "||a"] {
            let _ = with_heat(&format!("heat{}", chain.repeat(2040 / chain.len())));
        }
    }
}
