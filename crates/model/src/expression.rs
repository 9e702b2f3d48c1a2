//! CEL expressions over a record. Each field is a variable, and `record` is a map of them all.

use std::sync::{Arc, LazyLock};

pub use cel::Value;
use cel::{Context, IdedExpr, parser::Parser};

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
