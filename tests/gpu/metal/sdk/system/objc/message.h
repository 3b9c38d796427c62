#pragma once

extern "C" {
void objc_msgSend();

// metal-cpp names these on x86-64, for results that the Metal runtime never asks for.
void objc_msgSend_fpret();
void objc_msgSend_stret();
}
