---@meta argparse
-- The part of argparse that tide and its examples use.

---An argument, an option or a flag. Each method sets a property, and returns the element.
---@class argparse.Element
---@field args fun(self: argparse.Element, count: integer|string): argparse.Element
---@field argname fun(self: argparse.Element, name: string): argparse.Element
---@field choices fun(self: argparse.Element, choices: string[]): argparse.Element
---@field count fun(self: argparse.Element, count: integer|string): argparse.Element

---@class argparse.Parser
---@field argument argparse.Adder
---@field option argparse.Adder
---@field flag argparse.Adder
---@field parse fun(self: argparse.Parser, words?: string[]): table<string, any> by default of `arg`
---@field error fun(self: argparse.Parser, message: string) prints the usage and the message, and ends the process

---@alias argparse.Adder fun(self, name: string, help?: string, default?: string, read?: function): argparse.Element

---@param name string
---@param description? string
---@return argparse.Parser
return function(name, description) end
