#pragma once

extern "C" {
void objc_msgSend();

// metal-cpp refers to these on x86-64, but only for results that the Metal runtime never asks for.
void objc_msgSend_fpret();
void objc_msgSend_stret();
}
